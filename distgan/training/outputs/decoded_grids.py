"""The sample grids of a run in latents. A CPU decodes about one image a second, so they are rationed."""

import time
from pathlib import Path

import torch

from distgan.config.data import Latents
from distgan.data.loading.prior import ConditionPrior
from distgan.models.decoded import DecodedGenerator
from distgan.models.generator import Generator
from distgan.sampling.grids import save_sample_grid
from distgan.vae.networks import Decoder

_PIXELS_ON_A_CPU = 2**18
_FEWEST_IMAGES = 4
_FREE_SECONDS, _SHARE_OF_THE_RUN = 10, 0.05


class DecodedGrids:
    """A VAE that is missing or changed stops the constructor."""

    def __init__(self, latents: Latents, device: torch.device) -> None:
        self._decoder = Decoder(latents).to(device)
        self._most = None if device.type == "cuda" else max(_FEWEST_IMAGES, _PIXELS_ON_A_CPU // latents.image_size**2)
        self._started, self._spent = time.monotonic(), 0.0

    @property
    def affordable(self) -> bool:
        return self._spent <= _FREE_SECONDS + _SHARE_OF_THE_RUN * (time.monotonic() - self._started)

    def save(self, generator: Generator, prior: ConditionPrior, path: Path) -> None:
        began, decoded = time.monotonic(), DecodedGenerator(generator, self._decoder)
        save_sample_grid(decoded, decoded.spec, prior, path, most=self._most)
        self._spent += time.monotonic() - began
