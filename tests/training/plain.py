"""Networks as a researcher writes them, for 8-pixel images in three classes."""

import torch
from torch import nn


class G(nn.Module):
    z_dim = 6

    def __init__(self, norm=nn.Identity, wrap=lambda layer: layer, dropout=0.0):
        super().__init__()
        self.embedding, self.stem = nn.Embedding(3, 6), wrap(nn.Linear(6, 4 * 4 * 4))
        self.layers = nn.Sequential(norm(4), nn.ReLU(), nn.Dropout(dropout), nn.ConvTranspose2d(4, 3, 4, 2, 1))

    def forward(self, z, labels):
        return self.layers(self.stem(z + self.embedding(labels)).view(-1, 4, 4, 4)).tanh()


class D(nn.Module):
    def __init__(self, logits=1, norm=nn.Identity, wrap=lambda layer: layer, dropout=0.0):
        super().__init__()
        self.trunk = nn.Sequential(wrap(nn.Conv2d(3, 4, 4, 2, 1)), norm(4), nn.SiLU(), nn.Dropout(dropout))
        self.head, self.embedding = nn.Linear(64, logits), nn.Embedding(3, 64)

    def forward(self, images, labels):
        features = self.trunk(images).view(len(images), -1)
        return self.head(features * self.embedding(labels)).squeeze(1)


def seeded(make, *arguments, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make(*arguments, **options)
