"""Fitting a generator's last layer so that, at another size, it starts out making the old images."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.conditions import kind_of
from distgan.models.generator import Generator
from distgan.models.spectral import converge_spectral_vectors

PIXELS = 2**16
ITERATIONS = 40
CLOSE_ENOUGH = 0.02  # of the old images' variance


def fit_last_layers(new: Generator, old: Generator, names: Collection[str]) -> None:
    """Least squares on one batch, which costs about as much as a few training steps. Only `names` change."""
    spec, device = new.spec, next(new.parameters()).device
    count = min(max(PIXELS // max(spec.size, old.spec.size // 2) ** 2, 4), 64)
    z = torch.randn(count, max(new.z_dim, old.z_dim)).to(device)
    labels = kind_of(spec.condition).blank(spec, count).to(device)
    if kind_of(spec.condition).has_classes:
        labels = torch.randint(len(spec.condition.names), (count,)).to(device)
    with torch.no_grad():
        wanted = F.interpolate(old.to(device)(z[:, : old.z_dim], labels), spec.size, mode="bilinear", antialias=True)
        wanted = wanted if wanted.shape[1] == spec.channels else wanted.mean(1, keepdim=True)
    fitted = [value for name, value in new.named_parameters() if name in names]
    optimiser = torch.optim.LBFGS(fitted, max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def error() -> Tensor:
        converge_spectral_vectors(last_layers)
        loss = (new(z[:, : new.z_dim], labels) - wanted).square().mean() / wanted.var().clamp_min(1e-8)
        for value, gradient in zip(fitted, torch.autograd.grad(loss, fitted), strict=True):
            value.grad = gradient.contiguous()
        return loss.detach()

    last_layers = nn.ModuleList(new.get_submodule(name.rpartition(".")[0]) for name in names if "." in name)
    with _only_the_end_runs(new, set(fitted)):
        if error() > CLOSE_ENOUGH:
            optimiser.step(error)
    new.zero_grad()


@contextmanager
def _only_the_end_runs(generator: Generator, fitted: set[nn.Parameter]) -> Iterator[None]:
    """A stage that holds nothing to fit runs once, and then gives the same result again."""
    stages = [stage for stage in generator.get_submodule("stages").children() if fitted.isdisjoint(stage.parameters())]
    results: dict[nn.Module, Tensor] = {}

    def remembering(stage: nn.Module, *inputs: object) -> Tensor:
        if stage not in results:
            with torch.no_grad():
                results[stage] = type(stage).forward(stage, *inputs)
        return results[stage].clone()

    for stage in stages:
        stage.forward = remembering.__get__(stage)
    try:
        yield
    finally:
        for stage in stages:
            del stage.forward
