"""The fast encoder and decoder against diffusers, and finding a VAE."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from distgan.core.errors import UserError
from distgan.vae.files import CONFIG, WEIGHTS, find_vae
from distgan.vae.networks import Encoder
from tests.data.servers import Files, serving
from tests.helpers import free_port, run
from tests.latents import as_input, decoder_of, diffusers_vae, pixels_of

CPU = torch.device("cpu")
COMMIT = "b" * 40


@pytest.fixture(autouse=True)
def float32_on_any_cpu(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


@pytest.mark.parametrize("count, side", [(5, 10), (1, 44)])
def test_the_encoder_equals_diffusers(wide, count, side):
    pixels = pixels_of(count, side)
    expected = diffusers_vae(wide).encode(as_input(pixels)).latent_dist
    found = Encoder(find_vae(str(wide)), CPU)(pixels).permute(0, 3, 1, 2).float()
    assert_close(found, torch.cat([expected.mean, expected.std], 1), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("with_gradient", [False, True])
def test_the_decoder_equals_diffusers(wide, with_gradient):
    z = torch.randn(2, 4, 7, 7, generator=torch.Generator().manual_seed(0)).requires_grad_(with_gradient)
    found, expected = decoder_of(wide, 4)(z), diffusers_vae(wide).decode(z).sample.clamp(-1, 1)
    assert_close(found, expected, rtol=0, atol=1e-4)
    if with_gradient:
        assert_close(*(torch.autograd.grad(each.sum(), z) for each in (found, expected)), rtol=1e-3, atol=1e-3)


NARROW = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
KINDS = {
    "AutoencoderKLFlux2": NARROW | {"block_out_channels": (8, 8), "norm_num_groups": 2, "latent_channels": 32},
    "AutoencoderTiny": {
        **{f"{side}_block_out_channels": (8, 8) for side in ("encoder", "decoder")},
        **{f"num_{side}_blocks": (1, 1) for side in ("encoder", "decoder")},
    },
    "AutoencoderDC": {
        "latent_channels": 8,
        **{f"{side}_block_out_channels": (8, 8) for side in ("encoder", "decoder")},
        **{f"{side}_layers_per_block": (1, 1) for side in ("encoder", "decoder")},
        **{f"{side}_qkv_multiscales": ((), ()) for side in ("encoder", "decoder")},
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_autoencoders_in_a_pipeline_s_folder(kind, tmp_path):
    import diffusers

    model, pixels = getattr(diffusers, kind)(**KINDS[kind]).eval().requires_grad_(False), pixels_of(2, 16)
    model.save_pretrained(tmp_path / "vae")
    encoder = Encoder(find_vae(str(tmp_path)), CPU)
    assert (encoder.factor, encoder.channels) == (2, model.config.latent_channels)
    mean = encoder(pixels).permute(0, 3, 1, 2)[:, : encoder.channels].float()
    expected = model(as_input(pixels)).sample.clamp(-1, 1) if kind != "AutoencoderTiny" else model.decode(mean).sample
    assert_close(decoder_of(tmp_path, encoder.channels)(mean), expected.clamp(-1, 1), rtol=0, atol=5e-3)


def edit_config(**changes):
    return lambda folder: (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


@pytest.mark.parametrize(
    "spoil, message",
    [
        (shutil.rmtree, "neither a folder nor a name"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "diffusion_pytorch_model.bin"), f"has no {WEIGHTS}"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b"cut"), "cannot load"),
        (lambda folder: (folder / CONFIG).write_text("[1"), "no config of an autoencoder"),
        (edit_config(_class_name="UNet2DModel"), "no config of an autoencoder"),
        (edit_config(_class_name="AutoencoderOfTomorrow"), "upgrade diffusers"),
        (edit_config(layers_per_block=2), "has no weights for|cannot load"),
    ],
)
def test_what_is_no_vae_is_refused(vae, tmp_path, spoil, message):
    spoil(folder := Path(shutil.copytree(vae, tmp_path / "vae")))
    with pytest.raises(UserError, match=message):
        Encoder(find_vae(str(folder)), CPU)


def test_the_extra_is_named(vae, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(UserError, match=r"distgan\[latents\]"):
        find_vae(str(vae))


class Pipeline(Files):
    """ada/pipeline on a Hub, with the VAE in a subfolder."""

    def do_GET(self):
        place, _, name = self.path.rpartition("/")
        known = place in (f"/ada/pipeline/resolve/{revision}/vae" for revision in ("v1", COMMIT))
        content = Path(self.server.folder, name).read_bytes() if known else b""
        self.send_response(200 if known else 404)
        found = {"ETag": hashlib.sha1(content).hexdigest()} if known else {"X-Error-Code": "EntryNotFound"}
        for header in (found | {"X-Repo-Commit": COMMIT, "Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    do_HEAD = do_GET


SCRIPT = """
import sys, huggingface_hub.constants
from distgan import UserError
from distgan.vae.files import find_vae
for name in sys.argv[1:]:
    try:
        print(*find_vae(name)[1:])
    except UserError as error:
        print(type(error).__name__, error)
"""


def test_a_hub_name_gives_its_commit_which_then_needs_no_network(vae, tmp_path):
    def lines(address, *names):
        hub = {"HF_ENDPOINT": address, "NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": 0}
        hub |= {"DISTGAN_CACHE": tmp_path / "ours", "HF_HUB_CACHE": tmp_path / "theirs"}
        return run([sys.executable, "-c", SCRIPT, *names], hub | {"HF_HUB_ETAG_TIMEOUT": 1_500_000_000}).stdout

    expected = f"ada/pipeline {COMMIT} {find_vae(str(vae)).checksum}"
    with serving(Pipeline, folder=vae) as server:
        found, missing = lines(server.url, "ada/pipeline@v1", "ada/other").splitlines()
    assert found == expected and missing.startswith("UserError 'ada/other' is no folder")
    found, missing = lines(f"http://127.0.0.1:{free_port()}", f"ada/pipeline@{COMMIT}", "ada/third").splitlines()
    assert found == expected and missing.startswith("PassingFault") and "hf download ada/third" in missing
    (tmp_path / "ours/weights").rename(tmp_path / "theirs")
    assert lines(f"http://127.0.0.1:{free_port()}", "ada/pipeline@v1").strip() == expected
