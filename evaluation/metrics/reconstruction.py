"""How near an enlarged image is to the original: PSNR and MS-SSIM, one value an image, from uint8 NCHW."""

import torch
import torch.nn.functional as F
from torch import Tensor

SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)  # Wang, Simoncelli and Bovik (2003)
WINDOW, SIGMA = 11, 1.5
LUMINANCE_FLOOR, CONTRAST_FLOOR = 0.01**2, 0.03**2
MAX_PSNR = 100.0  # for equal images, so that a mean stays finite


def psnr(images: Tensor, originals: Tensor) -> Tensor:
    error = (images.float() - originals.float()).square().mean((1, 2, 3))
    return (10 * torch.log10(255**2 / error)).clamp(max=MAX_PSNR)


def ms_ssim(images: Tensor, originals: Tensor) -> Tensor:
    """The mean over channels. At scales smaller than the window, the window and its width shrink to fit."""
    x, y = (batch.float().flatten(0, 1)[:, None] / 255 for batch in (images, originals))
    score = x.new_ones(len(x))
    for scale, weight in enumerate(SCALE_WEIGHTS, 1):
        mean_x, mean_y, xx, yy, xy = _blur(torch.cat([x, y, x * x, y * y, x * y])).chunk(5)
        squares, product = mean_x**2 + mean_y**2, mean_x * mean_y
        similarity = (2 * (xy - product) + CONTRAST_FLOOR) / (xx + yy - squares + CONTRAST_FLOOR)
        if scale == len(SCALE_WEIGHTS):
            similarity *= (2 * product + LUMINANCE_FLOOR) / (squares + LUMINANCE_FLOOR)
        score *= similarity.mean((1, 2, 3)).clamp(min=0) ** weight
        x, y = (F.avg_pool2d(batch, 2, ceil_mode=True) for batch in (x, y))
    return score.view(len(images), -1).mean(1)


def _blur(maps: Tensor) -> Tensor:
    size = min(WINDOW, *maps.shape[2:])
    offsets = torch.arange(size, device=maps.device) - (size - 1) / 2
    window = (-0.5 * (offsets / (SIGMA * size / WINDOW)) ** 2).softmax(0)
    return F.conv2d(F.conv2d(maps, window.view(1, 1, -1, 1)), window.view(1, 1, 1, -1))
