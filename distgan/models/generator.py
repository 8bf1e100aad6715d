"""What every generator offers."""

from typing import Self

from torch import Tensor, nn

from distgan.config.data import DataSpec
from distgan.config.model import GeneratorSettings
from distgan.models.conditioning import ConditionEncoder
from distgan.models.spectral import weighted_layers
from distgan.runtime.groups import BatchGroup
from distgan.runtime.precision import widen


class Generator(nn.Module):
    """An architecture subclasses this and writes `synthesise`."""

    bn_group: BatchGroup | None = None
    """The trainer's BN groups, for calls that pass none."""
    noise_dim = 0
    """The last so many numbers of z are maps of noise, which truncation leaves alone."""
    bounded = True
    """A tanh holds the output to [-1, 1]."""

    def __init__(self, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__()
        self.spec = spec
        self.bounded = self.bounded and not spec.latents
        self.z_dim = settings.z_dim
        self.encode = ConditionEncoder(spec.condition)
        self.register_load_state_dict_post_hook(_prepare_again)

    def synthesise(self, z: Tensor, y: Tensor, group: BatchGroup | None) -> Tensor:
        """Images before the tanh, from noise and the encoded condition. `group` is for the BN layers."""
        raise NotImplementedError

    def noise_shape(self, conditions: Tensor) -> tuple[int, ...]:
        """Of one sample's z."""
        return (self.z_dim,)

    def forward(self, z: Tensor, labels: Tensor | None = None, group: BatchGroup | None = None) -> Tensor:
        if labels is None and self.encode.kind.conditional:
            raise ValueError("This generator is conditional: call it with z and labels.")
        in_step = self.training and group is not None  # any other caller may use `view`
        if group is None and self.training and self.bn_group and len(z) % self.bn_group.share == 0:
            group = self.bn_group
        images = widen(self.synthesise(z, self.encode(z if labels is None else labels), group))
        images = images.tanh() if self.bounded else images
        return images if in_step else images.contiguous()

    def drafts(self, z: Tensor, labels: Tensor, group: BatchGroup | None = None) -> Tensor:
        """What the step shows D: the images, or (N, K, C, H, W) from a family that makes them in K ever finer goes."""
        return self(z, labels, group)

    def freeze(self) -> Self:
        """Eval mode, with spectral norm and the folds computed once. It no longer follows edits to its weights."""
        self.thaw().eval().requires_grad_(False)
        for layer in weighted_layers(self):
            layer.prepared = layer.kernel().detach()
        return self

    def thaw(self) -> Self:
        """Compute from the weights at each call, as any module does."""
        for layer in weighted_layers(self):
            layer.prepared = None
        return self

    def train(self, mode: bool = True) -> Self:
        """A generator that was loaded for sampling becomes trainable."""
        if mode and not self.training and not any(value.requires_grad for value in self.parameters()):
            self.thaw().requires_grad_(True)
        return super().train(mode)

    @property
    def frozen(self) -> bool:
        return not self.training and any(layer.prepared is not None for layer in weighted_layers(self))


def last_draft(images: Tensor) -> Tensor:
    """The finished images among what `Generator.drafts` gives."""
    return images[:, -1] if images.ndim == 5 else images


def _prepare_again(generator: Generator, _: object) -> None:
    if generator.frozen:
        generator.freeze()
