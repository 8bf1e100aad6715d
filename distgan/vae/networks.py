"""A diffusers autoencoder as a fast encoder, and as a decoder of normalised latents."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from distgan.config.data import Latents
from distgan.core.errors import UserError, first_line
from distgan.runtime import compiler
from distgan.runtime.precision import HALF_DTYPES, choose_precision, widen
from distgan.runtime.randomness import random_state_kept
from distgan.runtime.tuning import tune_device
from distgan.vae.convolutions import speed_up
from distgan.vae.files import VaeFiles, class_in, vae_of

_TRIAL_SIDE = 64
# Pixels in all, from which compiling repays itself. It fuses each group norm with its SiLU.
_LONG_JOB = {"cuda": 2**32, "cpu": 2**27}


def load_plain(files: VaeFiles) -> Any:
    """Frozen, in float32 on the CPU. The class is diffusers' own, so no code comes from the files."""
    import diffusers

    name = class_in(files.folder)
    try:
        with random_state_kept(torch.device("cpu")):
            model, report = getattr(diffusers, str(name)).from_pretrained(
                files.folder, use_safetensors=True, local_files_only=True, output_loading_info=True
            )
    except Exception as error:  # diffusers passes on those of safetensors, torch and each class's constructor
        raise UserError(
            f"diffusers {diffusers.__version__} cannot load the {name} in '{files.folder}' "
            f"({first_line(error)[:300]}). Download it again, or upgrade diffusers."
        ) from None
    if missing := report["missing_keys"]:
        raise UserError(f"The VAE in '{files.folder}' has no weights for {min(missing)}. Download it again.")
    return model.float().eval().requires_grad_(False)


def _load_half(files: VaeFiles, unused: str) -> Any:
    model = load_plain(files)
    setattr(model, unused, None)
    speed_up(model)
    return nn.Module.to(model, memory_format=torch.channels_last)


def _mean_and_std(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    images = images.expand(-1, model.config.in_channels, -1, -1).contiguous(memory_format=torch.channels_last)
    [latent, *_] = model.encode(images, return_dict=False)
    if isinstance(latent, Tensor):  # an autoencoder that is not variational
        return latent, torch.zeros_like(latent)
    return latent.mean, (latent.logvar.float() / 2).exp()


class Encoder:
    """From uint8 NHWC images to float16 NHWC: the latent's mean, then its standard deviation."""

    _run: Callable[[Tensor], Tensor]

    def __init__(self, files: VaeFiles, device: torch.device) -> None:
        self.files, self.device = files, device
        self._load(HALF_DTYPES.get(choose_precision("auto", device), torch.float32))
        self.image_channels = getattr(self.model.config, "in_channels", 3)
        try:
            blank = torch.zeros(1, _TRIAL_SIDE, _TRIAL_SIDE, self.image_channels, dtype=torch.uint8, device=device)
            _, side, _, both = self._run(blank).shape
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise UserError(
                f"'{files.name}' is a {class_in(files.folder)}, which does not encode still images "
                f"({first_line(error)}). Use an AutoencoderKL or its kin."
            ) from None
        self.factor, self.channels = _TRIAL_SIDE // side, both // 2

    def batch_size(self, size: int) -> int:
        """A CPU is fastest while the feature maps stay in its cache."""
        on_cpu = 2**16 if self.dtype == torch.float32 else 2**17
        return max(1, (on_cpu if self.device.type == "cpu" else 2**21) // size**2)

    def prepare_for(self, pixels: int) -> None:
        """For a job of so many pixels in all."""
        if self.device.type == "cpu":  # cuDNN's search would make one rank's rounding differ from another's
            tune_device(self.device)
        is_long = self.dtype != torch.float32 and pixels >= _LONG_JOB.get(self.device.type, pixels + 1)
        if is_long and not compiler.compiler_problem(self.device):
            self._run, self.compiled = compiler.compiled(self._moments, self.device), True

    def __call__(self, images: Tensor) -> Tensor:
        images = images.to(self.device)
        count, parts = len(images), []
        batch = self.batch_size(images.shape[1])
        if self.compiled:  # for one shape
            images = images[torch.arange(count + -count % batch, device=self.device).clamp(max=count - 1)]
        for part in images.split(batch):
            parts.append(self._run(part))
            if self.dtype == torch.float16 and not parts[-1].isfinite().all():  # as SDXL's VAE is known to give
                self._load(torch.float32)
                parts[-1] = self._run(part)
        return torch.cat(parts)[:count]

    def _load(self, dtype: torch.dtype) -> None:
        """Weights in 16 bits, since autocast would take each group norm's input to 32 bits and back."""
        self.model = nn.Module.to(_load_half(self.files, "decoder"), self.device, dtype)
        self.dtype, self.compiled = dtype, False
        self._run = self._moments

    def _moments(self, images: Tensor) -> Tensor:
        moments = _mean_and_std(self.model, (images.permute(0, 3, 1, 2) / 127.5 - 1).to(self.dtype))
        return torch.cat([each.half() for each in moments], 1).permute(0, 2, 3, 1)


class _Normalising(nn.Module):
    mean: Tensor
    unit: Tensor

    def __init__(self, latents: Latents, unused: str) -> None:
        super().__init__()
        self.model, self.latents = _load_half(vae_of(latents), unused), latents
        self.register_buffer("mean", torch.tensor(latents.mean)[:, None, None], persistent=False)
        self.register_buffer("unit", torch.tensor(latents.units)[:, None, None], persistent=False)


class MeanEncoder(_Normalising):
    """From NCHW in [-1, 1] to the means of the latents, as the networks know them."""

    def __init__(self, latents: Latents) -> None:
        super().__init__(latents, unused="decoder")

    def forward(self, images: Tensor) -> Tensor:
        return ((_mean_and_std(self.model, images)[0] - self.mean) / self.unit).contiguous()


class Decoder(_Normalising):
    """From latents as the networks know them to NCHW in [-1, 1]."""

    def __init__(self, latents: Latents) -> None:
        super().__init__(latents, unused="encoder")

    def forward(self, latents: Tensor) -> Tensor:
        latents = (latents * self.unit + self.mean).contiguous(memory_format=torch.channels_last)
        # The feature maps are some hundred times as large as the images.
        most = max(1, (1 if latents.is_cpu else 2**19) // self.latents.image_size**2)
        parts = [latents] if torch.compiler.is_compiling() else latents.split(most)
        images = widen(torch.cat([self.model.decode(part, return_dict=False)[0] for part in parts]))
        if self.latents.image_channels == 1:
            images = images.mean(1, keepdim=True)
        return images.clamp(-1, 1).contiguous()
