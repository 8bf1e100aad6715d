"""Each peer checkpoint gives its maker's numbers."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from distgan import load_generator
from distgan.importers.conversion import import_checkpoint
from distgan.models.build import build_discriminator, build_generator
from distgan.snapshots.snapshot import load_snapshot, open_snapshot

PEERS = [
    "biggan-pytorch-32",
    "biggan-pytorch-128",
    "biggan-pytorch-deep-128",
    "studiogan-biggan-32",
    "studiogan-sngan-32",
]
LOSSES = {
    "hinge": (lambda real, fake: F.relu(1 - real).mean() + F.relu(1 + fake).mean(), lambda fake: -fake.mean()),
    "softplus": (
        lambda real, fake: F.softplus(-real).mean() + F.softplus(fake).mean(),
        lambda fake: F.softplus(-fake).mean(),
    ),
}


def gradient_norm(loss, network):
    gradients = torch.autograd.grad(loss, list(network.parameters()), retain_graph=True)
    return torch.cat([gradient.flatten() for gradient in gradients]).double().norm().float()


def numbers_of(folder, inputs):
    snapshot = load_snapshot(folder)
    g = build_generator(snapshot.settings, snapshot.spec, initialise=False)
    d = build_discriminator(snapshot.discriminator_settings, snapshot.spec, initialise=False)
    g.load_state_dict(open_snapshot(snapshot.folder).weights("raw_generator"))
    d.load_state_dict(open_snapshot(snapshot.folder).weights("discriminator"))
    numbers = {
        "images": load_generator(folder)(inputs["z"], inputs["labels"]),
        "real_logits": d.eval()(inputs["real_images"], inputs["real_labels"]),
    }
    real = d.train()(inputs["real_images"], inputs["real_labels"])
    fake = d(g(inputs["z"], inputs["labels"]), inputs["labels"])
    for name, (d_loss, g_loss) in LOSSES.items():
        for letter, loss, network in (("d", d_loss(real, fake), d), ("g", g_loss(fake), g)):
            numbers[f"{name}_{letter}_loss"] = loss
            numbers[f"{name}_{letter}_grad_norm"] = gradient_norm(loss, network)
    return numbers


@pytest.mark.parametrize("peer", PEERS)
def test_images_logits_losses_and_gradient_norms(shared, tmp_path, peer):
    expected = load_file(shared / "peers" / peer / "expected.safetensors")
    import_checkpoint(shared / "peers" / peer, tmp_path / "snapshot")
    numbers = numbers_of(tmp_path / "snapshot", expected)
    assert len(numbers) == 10
    for name, value in numbers.items():
        relative = 0 if name == "images" else 1e-4
        torch.testing.assert_close(value, expected[name], atol=1e-4, rtol=relative, msg=lambda m, n=name: f"{n}: {m}")
