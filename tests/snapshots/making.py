"""Small snapshots with random weights."""

import numpy as np
import torch
from PIL import Image

from distgan.config.data import Condition, DataSpec
from distgan.config.model import GeneratorSettings
from distgan.data.loading.prior import ConditionPrior
from distgan.models.build import build_generator
from distgan.models.normalisation import take_standing_statistics
from distgan.runtime.ranks import Runtime
from distgan.sampling.request import SampleRequest, write_samples
from distgan.snapshots.snapshot import save_snapshot

ANIMALS = ("cat", "dog", "fox", "owl")


def make_snapshot(folder, kind="class", names=ANIMALS, size=16, channels=3, weights=None, step=7, **settings):
    torch.manual_seed(step)
    names, statistics = () if kind in ("none", "image") else names, {}
    if kind == "vector":
        prior = ConditionPrior(rows=torch.rand(50, len(names)) * 60 + 20)
        statistics = {"mean": prior.rows.mean(0).tolist(), "std": prior.rows.std(0).tolist()}
    elif kind == "multilabel":
        prior = ConditionPrior(rows=torch.rand(50, len(names)).round())
    else:
        prior = ConditionPrior(torch.tensor(weights)) if weights else ConditionPrior.uniform(len(names))
    spec = DataSpec(size=size, channels=channels, condition=Condition(kind=kind, names=names, **statistics))
    settings = GeneratorSettings(**{"width": 2, "z_dim": 12, "embedding": 6, "split_z": True} | settings)
    generator = build_generator(settings, spec).eval()
    conditions = torch.rand(32, channels, 4, 4) if kind == "image" else prior.draw(32, torch.Generator())
    take_standing_statistics(generator, [(torch.randn(32, *generator.noise_shape(conditions)), conditions)])
    for name, parameter in generator.named_parameters():
        if name.endswith("gate") or (parameter.ndim == 4 and not parameter.any()):  # these start switched off
            parameter.data.fill_(0.5)
    save_snapshot(folder, generator, settings, spec, prior, step)
    return folder


def sample(model, out, **options):
    write_samples(SampleRequest(str(model), out, **options), Runtime(torch.device("cpu")))
    return out


def arrays(model, folder, **options):
    with np.load(sample(model, folder / "samples.npz", **options)) as stored:
        return stored["arr_0"], stored["arr_1"]


def files_in(folder):
    return {str(path.relative_to(folder)): np.array(Image.open(path)) for path in sorted(folder.rglob("*.png"))}
