"""Consistency regularisation (Zhang et al., 2020): python examples/consistency.py shards runs/consistency 2000"""

import sys

import torch

import distgan


def consistency(p):
    """D should give a real image the same logit after it is mirrored or shifted."""
    mirrored = torch.rand_like(p.real[:, :1, :1, :1]) < 0.5
    changed = torch.where(mirrored, p.real.flip(3), p.real).roll((2, 2), (2, 3))
    return 10 * (p.discriminator(changed, p.real_labels) - p.real_logits).square().mean()


def show(step, metrics):
    print(f"step {step}: consistency {metrics['consistency']:.4f}")


if __name__ == "__main__":
    data, run_dir, steps = sys.argv[1:]
    settings = {"train.steps": int(steps)}
    distgan.train("tiny", data, run_dir, settings, d_terms={"consistency": consistency}, callbacks=[show])
