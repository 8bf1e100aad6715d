"""A DCGAN of plain torch layers on a `datasets` set: python examples/dcgan.py uoft-cs/cifar10 runs/dcgan 20000"""

import sys

from datasets import load_dataset
from torch import nn

import distgan


class Generator(nn.Module):
    def __init__(self, z_dim=100, classes=10):
        super().__init__()
        self.z_dim, self.embedding = z_dim, nn.Embedding(classes, z_dim)
        self.layers = nn.Sequential(nn.Linear(z_dim, 256 * 4 * 4), nn.Unflatten(1, (256, 4, 4)))
        for inputs, outputs in ((256, 128), (128, 64), (64, 3)):
            self.layers.extend([nn.BatchNorm2d(inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)])

    def forward(self, z, labels):
        return self.layers(z + self.embedding(labels)).tanh()


class Discriminator(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(0.2))
        for width in (64, 128):
            self.layers.extend([nn.Conv2d(width, 2 * width, 4, 2, 1), nn.BatchNorm2d(2 * width), nn.LeakyReLU(0.2)])
        self.logits = nn.Linear(256 * 4 * 4, classes)

    def forward(self, images, labels):
        return self.logits(self.layers(images).flatten(1)).gather(1, labels[:, None])


if __name__ == "__main__":
    name, run_dir, steps = sys.argv[1:]
    settings = {"train.steps": int(steps), "train.batch_size": 64, "data.size": 32, "loss.adversarial": "softplus"}
    settings |= {"optim.g_lr": 2e-4, "optim.d_lr": 2e-4, "optim.betas": (0.5, 0.999)}
    data = load_dataset(name, split="train")
    distgan.train("tiny", data, run_dir, settings, generator=Generator(), discriminator=Discriminator())
