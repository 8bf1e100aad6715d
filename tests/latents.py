"""Tiny random VAEs, and what they give."""

import numpy as np
import torch

from distgan.bench.inputs import write_random_vae
from distgan.config.data import Latents
from distgan.data.packing.latents import pack_latents
from distgan.vae.files import find_vae
from distgan.vae.networks import Decoder
from tests.networks import spec_of

# Of encoded latents. A CPU with instructions for bf16 encodes in it.
TOLERANCE = 0.1 if torch.cpu._is_avx512_bf16_supported() else 5e-3


def latent_spec(size=8, channels=4, factor=2, **options):
    """For `make_trainer`, with no files. `size` and `channels` are the latents'."""
    vae = {"vae": "", "revision": "", "checksum": "", "mean": [0] * channels, "std": [1] * channels}
    latents = Latents(image_size=size * factor, image_channels=3, size=size, **vae)
    return spec_of(size=size * factor, **options).model_copy(update={"latents": latents})


def spec_for(settings, **options):
    """Data that a preset is meant for."""
    size = settings.data.size or 32
    if not settings.data.latents:
        return spec_of(size=size, **options)
    return latent_spec(size // 8, 32 if settings.generator.architecture == "r3gan2" else 4, 8, **options)


def write_images(path, count=24, size=16, channels=3, seed=0):
    """An .npz in three classes."""
    images = np.random.default_rng(seed).integers(256, size=(count, size, size, channels), dtype=np.uint8)
    np.savez(path, images, np.arange(count) % 3)
    return path


def latent_set(folder, count=24, size=16, channels=4, factor=2, **options):
    """Writes `vae`, `images.npz` and the set `latents` in the folder. `size` is the images'."""
    write_random_vae(folder / "vae", channels, factor)
    images = write_images(folder / "images.npz", count, size)
    pack_latents(str(images), folder / "latents", size, str(folder / "vae"), **options)
    return folder / "latents"


def diffusers_vae(folder):
    """The oracle."""
    from diffusers import AutoencoderKL

    return AutoencoderKL.from_pretrained(folder).requires_grad_(False)


def as_input(pixels):
    return torch.as_tensor(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def pixels_of(count, side):
    return torch.randint(256, (count, side, side, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def decoder_of(folder, channels):
    """It leaves the latents as they are."""
    files, plain = find_vae(str(folder)), {"mean": [0] * channels, "std": [1] * channels, "scale": 1}
    identity = {"vae": files.name, "revision": files.revision, "checksum": files.checksum}
    return Decoder(Latents(image_size=16, image_channels=3, size=8, **identity, **plain))
