"""The collectives of a step, counted on two real ranks, and an estimate from them of the efficiency on many GPUs."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from distgan.bench.inputs import assumed_spec, pair_trainer
from distgan.bench.stages import Timing
from distgan.config.batches import BatchPlan, plan_batches
from distgan.config.loading import with_values
from distgan.config.settings import Settings
from distgan.core.errors import UserError
from distgan.core.files import write_json
from distgan.data.loading.stream import blank_images
from distgan.runtime.groups import free_groups_at_exit
from distgan.runtime.ranks import Runtime
from distgan.training.inputs import blank_pixels
from distgan.training.planning.arithmetic import step_flops
from distgan.training.supervision.preemption import SharedFlags

# Assumptions, not measurements: nodes of eight H100s with NVLink.
GPUS = (8, 64, 256)
GPUS_PER_NODE = 8
FLOPS = 370e12
NVLINK_BYTES_PER_SECOND = 350e9
NETWORKS = {"8×400 Gb/s": 300e9, "1×100 Gb/s": 11e9}  # bytes a second that an all-reduce gets between nodes
SECONDS_PER_HOP = 15e-6  # for each doubling of the ranks


@dataclass(frozen=True)
class Traffic:
    """Of one step on one rank, with the bytes of each all-reduce."""

    everywhere: list[int]
    in_bn_groups: list[int]
    """Only where a BN group spans ranks."""


def measure(settings: Settings, scratch: Path, large: bool) -> Iterator[Timing]:
    traffic, flops = count_traffic(settings, scratch), step_flops(settings, assumed_spec(settings))
    for gpus in GPUS:
        try:
            plan = plan_batches(settings.train, gpus)
        except UserError:
            continue
        messages = traffic.everywhere + (traffic.in_bn_groups if plan.group_ranks > 1 else [])
        fast, slow = (100 * efficiency(traffic, flops, plan, bandwidth) for bandwidth in NETWORKS.values())
        details = {"collectives": len(messages), "MB": sum(messages) / 1e6, f"% at {list(NETWORKS)[1]}": slow}
        yield Timing("scaling", f"{gpus} GPUs, {next(iter(NETWORKS))}", fast, "% (estimate)", details)


def efficiency(traffic: Traffic, flops: float, plan: BatchPlan, network: float) -> float:
    """Computing as a share of the step, if no collective overlaps with it."""

    def seconds(messages: list[int], ranks: int) -> float:
        bandwidth = network if ranks > GPUS_PER_NODE else NVLINK_BYTES_PER_SECOND
        return sum(SECONDS_PER_HOP * math.log2(ranks) + 2 * (1 - 1 / ranks) * size / bandwidth for size in messages)

    computing = flops / plan.world_size / FLOPS
    waiting = seconds(traffic.everywhere, plan.world_size) + seconds(traffic.in_bn_groups, plan.group_ranks)
    return computing / (computing + waiting)


def count_traffic(settings: Settings, scratch: Path) -> Traffic:
    """No message grows with the batch, so one sample a rank tells all."""
    settings = with_values(settings, {"train.bn_group": 2, "train.recompute": False, "run.precision": "fp32"})
    torch.multiprocessing.start_processes(_count_on_rank, (settings, scratch), nprocs=2)
    return Traffic(**json.loads((scratch / "traffic.json").read_bytes()))


def _count_on_rank(rank: int, settings: Settings, scratch: Path) -> None:
    free_groups_at_exit()
    dist.init_process_group("gloo", (scratch / "rendezvous").absolute().as_uri(), rank=rank, world_size=2)
    runtime, spec = Runtime(torch.device("cpu"), rank, 2), assumed_spec(settings)
    trainer = pair_trainer(settings, runtime)
    traffic, all_reduce = Traffic([], []), dist.all_reduce

    def counted(tensor: torch.Tensor, group: Any = None, **options: Any) -> Any:
        (traffic.everywhere if group is None else traffic.in_bn_groups).append(tensor.nbytes)
        return all_reduce(tensor, group=group, **options)

    images = blank_images(spec, settings.train.real_batches, 1)
    pixels = blank_pixels(settings, spec, runtime.device, settings.train.real_batches, 1)
    with mock.patch.object(dist, "all_reduce", counted):
        trainer.advance(images, torch.zeros(settings.train.real_batches, 1, dtype=torch.int64), pixels)
        SharedFlags(runtime).any_rank(False, False)
    if runtime.is_main:
        write_json(scratch / "traffic.json", vars(traffic))
