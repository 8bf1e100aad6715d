"""Networks that were trained in latents, joined to their VAE so that they give and take pixels."""

from typing import Any, Self

from torch import Tensor, nn

from distgan.config.data import Latents
from distgan.config.model import GeneratorSettings
from distgan.models.generator import Generator
from distgan.runtime.groups import BatchGroup
from distgan.vae.networks import Decoder, MeanEncoder


class DecodedGenerator(Generator):
    """`latent(z, labels)` gives what D was trained on, and `decoder` takes that."""

    def __init__(self, latent: Generator, decoder: Decoder) -> None:
        super().__init__(GeneratorSettings(), latent.spec.in_pixels())
        self.latent, self.decoder = latent, decoder
        self.z_dim, self.noise_dim, self.training = latent.z_dim, latent.noise_dim, latent.training

    def forward(self, z: Tensor, labels: Tensor | None = None, group: BatchGroup | None = None) -> Tensor:
        return self.decoder(self.latent(z, labels, group))

    def train(self, mode: bool = True) -> Self:
        """The decoder stays frozen."""
        self.training = self.latent.train(mode).training
        return self


class EncodingDiscriminator(nn.Module):
    """Judges an image by the mean of its latent. What has the shape of latents is judged as it is."""

    def __init__(self, latent: nn.Module, latents: Latents) -> None:
        super().__init__()
        self.latent: Any = latent
        self.encoder, self.shape = MeanEncoder(latents), (latents.channels, latents.size, latents.size)
        self.encoder.to(next(latent.parameters()).device)
        self.training = latent.training

    def forward(self, images: Tensor, *labels: Tensor) -> Tensor:
        return self.latent(self._encoded(images), *labels)

    def features(self, images: Tensor, *labels: Tensor) -> Tensor:
        return self.latent.features(self._encoded(images), *labels)

    def _encoded(self, images: Tensor) -> Tensor:
        return images if images.shape[1:] == self.shape else self.encoder(images)


def with_decoder(generator: Generator) -> Generator:
    """On the generator's device. One that gives pixels comes back as it is."""
    if not (latents := generator.spec.latents):
        return generator
    return DecodedGenerator(generator, Decoder(latents).to(next(generator.parameters()).device))
