"""A patch discriminator beside the preset's: python examples/second_discriminator.py shards runs/patches 2000"""

import sys

import torch
from torch import nn

import distgan
from distgan.nn import Conv2d


class Patches(nn.Module):
    """A logit for each patch of a colour image, whatever its label."""

    def __init__(self):
        super().__init__()
        halving = [Conv2d(3, 16, 4, 2, 1), nn.LeakyReLU(0.2), Conv2d(16, 32, 4, 2, 1), nn.LeakyReLU(0.2)]
        self.layers = nn.Sequential(*halving, Conv2d(32, 1, 3))

    def forward(self, images, labels):
        return self.layers(images).flatten(1)


def adamw(parameters):
    return torch.optim.AdamW(parameters, 2e-3, (0.0, 0.99), weight_decay=0.01)


if __name__ == "__main__":
    data, run_dir, steps = sys.argv[1:]
    settings = {"train.steps": int(steps), "data.channels": 3}
    distgan.train("tiny", data, run_dir, settings, discriminator=["resnet", Patches()], d_optimizer=adamw)
