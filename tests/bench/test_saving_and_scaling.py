import threading

import pytest
import torch

from distgan.bench import checkpoint, inputs, scaling
from distgan.config.batches import BatchPlan
from distgan.config.loading import load_settings
from distgan.models.build import build_discriminator, build_generator
from distgan.training.outputs.saving import BackgroundSaver
from tests.cluster.runs import NARROW


def test_a_save_returns_before_the_write_and_writes_the_values_of_its_moment():
    live, written, may_write = {"weights": torch.ones(3)}, [], threading.Event()
    saver = BackgroundSaver(live)
    saver.save(live, lambda tensors: written.append(may_write.wait() and tensors["weights"].tolist()))
    live["weights"].add_(1)
    assert saver.busy
    may_write.set()
    saver.wait()
    assert written == [[1, 1, 1]]


def test_the_checkpoint_benchmark_reports_both_ways_of_saving(tmp_path):
    [timing] = checkpoint.measure(load_settings("tiny", NARROW), tmp_path, large=False)
    assert timing.details["share of blocking"] == pytest.approx(timing.rate / timing.details["blocking save (s)"])


def test_a_step_sends_each_gradient_once_and_one_vote(tmp_path):
    settings = load_settings("tiny", ["train.d_steps=2"])
    spec = inputs.assumed_spec(settings)
    networks = build_generator(settings.generator, spec), build_discriminator(settings.discriminator, spec)
    g, d = (4 * sum(value.numel() for value in network.parameters()) for network in networks)
    traffic = scaling.count_traffic(settings, tmp_path)
    assert traffic.everywhere == pytest.approx([d, d, g, 8], rel=0.03)  # the flat tensors have some padding
    assert len(traffic.in_bn_groups) == 3 * 7  # G has seven BN layers, and runs forward twice and backward once


def test_the_estimate_is_that_of_a_ring():
    plan = BatchPlan(world_size=16, local=4, micro=4, bn_group=4)
    waiting = 4 * scaling.SECONDS_PER_HOP + 2 * 15 / 16
    estimate = scaling.efficiency(scaling.Traffic([10**9], [10**9]), 16 * scaling.FLOPS, plan, network=1e9)
    assert estimate == pytest.approx(1 / (1 + waiting))
