"""Every kind of step can be captured as a CUDA graph, and one that cannot goes on without."""

import pytest
import torch
import torch.nn.functional as F

from distgan.models.families import HEADS
from tests.latents import latent_spec
from tests.mock_gpu.device import CUDA, captures, graphed, launches
from tests.networks import advanced, batch_for, make_trainer, spec_of
from tests.training.test_step import EVERYTHING
from tests.training.test_transformer import SHRUNK, aligned  # noqa: F401

FAMILIES = {
    "resnet": (),
    "deep": ("generator.architecture=deep", "discriminator.architecture=deep", "generator.depth=1"),
    "superres": ("generator.architecture=superres", "generator.z_dim=2", "discriminator.architecture=superres"),
}
HEADS_OF = [
    *((family, head, "class") for family in ("resnet", "deep") for head in HEADS),
    *(("resnet", head, kind) for head in ("projection", "acgan") for kind in ("multilabel", "vector")),
    ("resnet", "projection", "none"),
    *(("superres", head, "image") for head in ("projection", "concat-input")),
]


def on_the_mock(*recipe, **options):
    return graphed(make_trainer("run.precision=auto", *recipe, runtime=CUDA, **options))


@pytest.mark.parametrize(("family", "head", "kind"), HEADS_OF)
def test_each_family_and_head_is_captured_with_repeatable_kernels(family, head, kind, capfd):
    recipe = (*FAMILIES[family], f"discriminator.head={head}", "run.deterministic=true")
    trainer = advanced(on_the_mock(*recipe, spec=spec_of(kind, 32 if kind == "image" else 16)), 3)
    assert len(captures(capfd.readouterr().err)) == 1
    batch = batch_for(trainer)
    replay = launches(lambda: trainer.advance(*batch))
    assert replay["GRAPH"] == 1 and not replay["cudnn"] and not replay["SYNC"]


def test_the_transformer_is_captured_with_its_drafts_and_its_teacher(aligned, capfd):  # noqa: F811
    recipe = (*SHRUNK, *aligned, "train.micro_batch=2", "run.deterministic=true")
    advanced(on_the_mock(*recipe, config="latent-imagenet256", spec=latent_spec()), 3)
    assert len(captures(capfd.readouterr().err)) == 1


@pytest.mark.parametrize("trunk", ["resnet", "deep"])
def test_super_resolution_is_repeatable_with_another_trunk(trunk, capfd):
    recipe = (*FAMILIES["superres"], f"discriminator.architecture={trunk}", "run.deterministic=true", "loss.r1=1")
    advanced(on_the_mock(*recipe, "loss.penalty_every=1", spec=spec_of("image", 40)), 3)
    assert len(captures(capfd.readouterr().err)) == 1


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("more", ["train.micro_batch=2", "train.recompute=true", "run.deterministic=true"])
def test_steps_with_and_without_the_penalties_get_a_graph_each(more, precision, capfd):
    advanced(on_the_mock(*EVERYTHING, more, f"run.precision={precision}"), 6)
    with_penalties, without = captures(capfd.readouterr().err)
    assert with_penalties > without


@pytest.mark.parametrize("preset", ["r3gan-cifar10", "r3gan2-cifar10"])
def test_r3gan_s_recipes_are_captured_with_repeatable_kernels(preset, capfd):
    advanced(on_the_mock("run.deterministic=true", "train.micro_batch=4", config=preset), 3)
    assert len(captures(capfd.readouterr().err)) == 1


def read_back(logits):
    logits.sum().item()


def copy_from_the_host(logits):
    torch.ones(2).to(logits.device)


def read_back_a_gradient(logits):
    if logits.requires_grad:
        logits.register_hook(lambda gradient: gradient * gradient.sum().item())


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("fault", [read_back, copy_from_the_host, read_back_a_gradient])
def test_a_spoilt_graph_is_never_replayed_and_leaves_the_device_as_it_was(fault, capfd):
    def plug_in(network, inputs, verdict):
        F.dropout(verdict.logits)
        fault(verdict.logits)

    trainer = on_the_mock("loss.r1=1", "loss.penalty_every=2")
    trainer.discriminator.head.register_forward_hook(plug_in)
    advanced(trainer, 2)
    eager = launches(lambda: advanced(trainer, 2))["cudnn"]
    advanced(trainer, 2)
    message = capfd.readouterr().err
    assert message.count("cannot be captured") == 1 and "captur" in message.partition("without one")[2]
    afterwards = launches(lambda: advanced(trainer, 2))
    assert afterwards["cudnn"] == eager and not afterwards["GRAPH"]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()

    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.empty(2**28, device="cuda").record_stream(torch.cuda.Stream())
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved  # less, if garbage was collected meanwhile
