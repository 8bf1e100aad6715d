"""CAT's supervision and the alignment term, in the step."""

import copy
import importlib.util
import shutil
import sys
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from distgan.config.loading import load_settings
from distgan.core.errors import UserError
from distgan.objectives.terms import Labelled
from distgan.training.networks import describe
from tests.cluster.warm import fail, succeed
from tests.helpers import run
from tests.latents import latent_spec
from tests.networks import advanced, batch_for, float64, make_trainer, spec_of
from tests.training.plain import D, seeded

SHRUNK = (
    *("generator.width=16", "generator.depth=4", "discriminator.width=16", "discriminator.depth=2"),
    *("train.batch_size=4", "loss.alignment=0", "optim.eps=1e-4"),
)
BARE = ("loss.r1=0", "loss.r2=0", "augment.policy=[]", "augment.part_probability={}", "augment.flip=false")


def shrunk(*recipe, **options):
    return make_trainer(*SHRUNK, *recipe, config="latent-imagenet256", **options)


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    """The settings for a DINOv2 with random weights and 4×4 patches."""
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("dinov2")
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder)
    return "loss.alignment=1", f"loss.alignment_network={folder}"


def test_the_gradients_are_those_of_cats_losses():
    with float64():
        trainer = shrunk(*BARE, "optim.clip=null", "train.micro_batch=2")
        g, d = copy.deepcopy([trainer.generator, trainer.discriminator])
        pixels, labels = (part[0] for part in batch_for(trainer))
        inputs, real = trainer.make_inputs(0, *batch_for(trainer)), pixels.permute(0, 3, 1, 2) / 127.5 - 1
        metrics = advanced(trainer).take_metrics()
        F.softplus(d(g.drafts(inputs.for_d.z[0], labels).detach(), labels) - d(real, labels)).mean().backward()
        x, updated = g.drafts(inputs.for_g.z[0], labels), trainer.discriminator
        first, second, third = (F.mse_loss(x[:, index], x[:, 3]) for index in range(3))
        consistency = 0.1 * (first / 3 + second / 2 + third) / 3
        loss = F.softplus(updated(real, labels) - updated(x, labels)).mean() + consistency
        loss.backward(inputs=list(g.parameters()))
    assert metrics["consistency"] == pytest.approx(consistency.item())
    for replica, network in ((trainer.core.g, g), (trainer.core.d, d)):
        assert_close(replica.views(replica.gradient), {name: value.grad for name, value in network.named_parameters()})


def test_terms_see_the_finished_image_and_all_drafts_are_augmented_alike():
    passes = []
    terms = {"loss.g_terms": {"look": lambda p: passes.append(p) or 0.0}}
    objective = advanced(shrunk(objects=terms)).objective
    [p] = passes
    assert p.drafts.shape == (4, 4, 3, 16, 16) and torch.equal(p.fake, p.drafts[:, 3]) and p.fake.is_contiguous()
    seen = [p.augmented(Labelled(each, p.fake_labels), False).images for each in p.drafts.unbind(1)]
    assert not torch.equal(seen[3], p.fake)
    assert_close(objective.discriminator(torch.stack(seen, 1), p.fake_labels), p.fake_logits)


@pytest.mark.parametrize(
    ("recipe", "objects"),
    [
        (("discriminator.architecture=resnet", "discriminator.width=2"), {}),
        (("generator.architecture=resnet", "generator.width=2", "train.bn_group=4"), {}),
        ((), {"discriminator.others": [seeded(D)]}),
        (("loss.penalty=exact", "generator.depth=2", "discriminator.head=adcgan", "train.d_steps=2"), {}),
    ],
)
def test_it_pairs_with_other_networks(recipe, objects):
    metrics = advanced(shrunk(*recipe, spec=spec_of(size=8), objects=objects)).take_metrics()
    assert all(0 < metrics[name] < 1e4 for name in ("g_grad_norm", "d_grad_norm", "r1", "r2"))
    assert ("consistency" in metrics) == ("generator.architecture=resnet" not in recipe)


def test_passes_and_recomputation_change_no_mathematics(aligned):
    with float64():
        ways = (), ("train.micro_batch=2", "train.recompute=true")
        whole, split = (advanced(shrunk(*aligned, *more, spec=latent_spec(4))) for more in ways)
    assert_close(split.state(), whole.state(), rtol=0, atol=1e-6)


def test_the_teacher_sees_the_pixels_of_a_latent_where_d_saw_that(aligned):
    trainer = shrunk(*aligned, "augment.policy=translation,mirror", spec=latent_spec(16, channels=3))
    term, seen = trainer.objective.terms["alignment"], defaultdict(list)
    mlp = copy.deepcopy(term.mlp)
    for module in (term.teacher, term.mlp, trainer.discriminator.trunk.stages[0]):
        module.register_forward_hook(lambda module, given, made: seen[module].append((given[0], made)))
    # Each latent is its image at half the side, with no deviation.
    small = torch.randint(256, (1, 4, 16, 16, 3), dtype=torch.uint8)
    means = torch.stack([small, small.flip(3)], 2) / 127.5 - 1
    pixels = small.repeat_interleave(2, 2).repeat_interleave(2, 3)
    trainer.advance(F.pad(means, (0, 3)), torch.zeros(1, 4, dtype=torch.int64), pixels)
    [(shown, targets)], [(tokens, _)], [(reals, _), *_] = seen[term.teacher], seen[term.mlp], seen[module]
    doubled = F.interpolate(127.5 * (reals[4:, -1] + 1), scale_factor=2)  # the first four have the penalty's noise
    assert_close(shown, F.interpolate(doubled, 224, mode="bicubic", antialias=True))
    value = trainer.take_metrics()["alignment"]
    # D has 8×8 patches, so four of them share each of the teacher's.
    made = mlp(tokens)
    patches = F.cosine_similarity(made[:, 1:].view(4, 4, 2, 4, 2, -1), targets[:, 1:].view(4, 4, 1, 4, 1, -1), -1)
    assert value == pytest.approx(2 - (F.cosine_similarity(made[:, 0], targets[:, 0]).mean() + patches.mean()).item())


def test_the_mlp_trains_and_resumes_and_the_teacher_is_not_stored(aligned):
    first = shrunk(*aligned)
    term = first.objective.terms["alignment"]
    before = copy.deepcopy(term)
    state = advanced(first).state()
    assert not torch.equal(term.mlp[0].weight, before.mlp[0].weight)
    assert_close(term.teacher.state_dict(), before.teacher.state_dict(), rtol=0, atol=0)
    assert not any("teacher" in name for name in state | first.frozen())
    resumed = shrunk(*aligned, recorded=first.choices)
    resumed.load_state(state, first.step)
    assert_close(advanced(resumed).state(), advanced(first).state(), rtol=0, atol=0)


def test_a_resume_knows_the_teacher_by_its_weights(aligned, shards, tmp_path):
    def train(teacher, steps):
        words = (*SHRUNK, "data.latents=false", f"data.path={shards}", f"run.dir={tmp_path}/run", "loss.alignment=1")
        return "train", "latent-imagenet256", *words, f"loss.alignment_network={teacher}", f"train.steps={steps}"

    first = aligned[1].partition("=")[2]
    succeed(*train(first, 1))
    moved = shutil.copytree(first, tmp_path / "moved")
    assert "Resuming" in succeed(*train(moved, 2))
    save_file(
        {name: -value for name, value in load_file(moved / "model.safetensors").items()}, moved / "model.safetensors"
    )
    assert "are not those of the last start" in fail(*train(moved, 3))


def test_a_teacher_that_cannot_be_downloaded_is_named_or_found_in_the_hub_s_cache(tmp_path):
    def folder_of(name, ok):
        script = f"from distgan.core.pretrained import alignment_folder as f; print(f('{name}'))"
        return run([sys.executable, "-c", script], {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path}, ok=ok)

    assert "hf download ada/dino " in folder_of("ada/dino", ok=False).stderr
    assert "neither a folder" in folder_of("dinoo", ok=False).stderr
    for name in ("refs/main", "snapshots/abc/config.json", "snapshots/abc/model.safetensors"):
        (path := tmp_path / "models--ada--dino" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("abc")
    assert folder_of("ada/dino", ok=True).stdout.strip() == str(path.parent)


def test_a_missing_teacher_stops_a_start_and_no_dry_run(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    missing = ("loss.alignment=1", f"loss.alignment_network={tmp_path}")
    assert "parameters" in describe(load_settings("latent-imagenet256", [*SHRUNK, *missing]), spec_of(), 1)
    with pytest.raises(UserError, match=r"has no config\.json.*loss\.alignment=0"):
        shrunk(*missing)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"distgan\[dinov2\].*loss\.alignment=0"):
        shrunk(*missing)
