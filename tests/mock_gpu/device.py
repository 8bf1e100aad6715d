"""Trainers on the mock, and what it counts."""

import ctypes
import re
from collections import Counter

import torch

from distgan.config.loading import load_settings
from distgan.data.loading.prior import ConditionPrior
from distgan.data.loading.stream import blank_images
from distgan.runtime.ranks import Runtime
from distgan.training.compilation import GraphedStep
from distgan.training.inputs import blank_pixels
from distgan.training.trainer import Trainer
from tests.latents import spec_for

CUDA = Runtime(torch.device("cuda", 0))
ON_THE_DEVICE = {"ACCELERATE_USE_CPU": "false"}


def launches(work):
    """By kernel, with copies and waits."""
    read = ctypes.CDLL("libcuda.so.1").mock_counts
    read.restype = ctypes.c_char_p
    read()
    work()
    return Counter({name: int(count) for count, name in re.findall(r"(\d+) (.*)", read().decode())})


def captures(output):
    """The nodes of each graph, from the mock's lines. Any other line of its is a complaint."""
    said = re.findall(r"MOCK-H100: (.*)", output)
    graphs = [re.fullmatch(r"captured (\d+) nodes on \d+ streams", line) for line in said]
    assert all(graphs) and "cannot be captured" not in output and "cannot combine" not in output, output
    return [int(graph[1]) for graph in graphs]


def graphed(trainer):
    """Captures the step without compiling it, which takes minutes."""
    trainer._run = GraphedStep(trainer.core, trainer.runtime)
    return trainer


def full_size(preset, *overrides, recorded=None):
    """A trainer, as on a resume since first weights take long to draw, and a function that takes a step."""
    settings = load_settings(preset, overrides)
    classes = 1000 if "imagenet" in preset else 10
    trainer = Trainer(
        settings, spec_for(settings, width=classes), ConditionPrior.uniform(classes), CUDA, recorded or {}
    )
    shape = settings.train.real_batches, settings.train.batch_size
    with torch.device("cuda"):
        images = blank_images(trainer.spec, *shape)
    conditions = torch.zeros(shape, dtype=torch.int64, device="cuda")
    pixels = blank_pixels(settings, trainer.spec, CUDA.device, *shape)
    return trainer, lambda: trainer.advance(images, conditions, pixels)


def peak_of(step):
    """In GB, as `estimated_gb` is."""
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() / 1e9
