"""A frozen DINOv2, for scoring and for the alignment term."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.core.errors import UserError

POSITION_OFFSET = 0.1
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Dinov2(nn.Module):
    """From NCHW in [0, 255], of `SIDE` pixels, to the class token and then the patches' tokens, row by row."""

    SIDE = 224
    mean: Tensor
    std: Tensor

    def __init__(self, folder: Path) -> None:
        super().__init__()
        from safetensors import SafetensorError
        from transformers import Dinov2Model

        try:
            with torch.random.fork_rng(devices=[]), _no_progress_bar():
                model, report = Dinov2Model.from_pretrained(folder, use_safetensors=True, output_loading_info=True)
        except (SafetensorError, RuntimeError, ValueError) as error:
            raise UserError(f"The DINOv2 weights in '{folder}' are damaged ({error}). Download them again.") from None
        if report["missing_keys"]:  # transformers would leave them random
            raise UserError(f"'{folder}' is no DINOv2: it lacks {min(report['missing_keys'])}. Name another folder.")
        embeddings = model.embeddings
        trained, across = embeddings.position_embeddings.detach().float(), self.SIDE // model.config.patch_size
        embeddings.position_embeddings = nn.Parameter(_positions(trained, across))
        self.model = model.float().eval().requires_grad_(False)
        self.width: int = model.config.hidden_size
        for name, values in (("mean", MEAN), ("std", STD)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(((images - self.mean) / self.std).to(self.model.dtype)).last_hidden_state


@contextmanager
def _no_progress_bar() -> Iterator[None]:
    """Each rank would write one to the log."""
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _positions(trained: Tensor, across: int) -> Tensor:
    """For our side, as DINOv2's own code and so dgm-eval resample them. `transformers` leaves the offset out."""
    side = math.isqrt(trained.shape[1] - 1)
    if side == across:
        return trained
    grid = trained[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, scale_factor=(across + POSITION_OFFSET) / side, mode="bicubic")
    return torch.cat([trained[:, :1], grid.flatten(2).mT], dim=1)
