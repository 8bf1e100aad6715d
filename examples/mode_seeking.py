"""A mode-seeking term (Mao et al., 2019): python examples/mode_seeking.py shards runs/mode-seeking 2000"""

import sys

import torch

import distgan


def mode_seeking(p):
    """With the same label, another z should give another image."""
    z = torch.randn_like(p.z)
    other = p.generator(z, p.fake_labels)
    return (z - p.z).abs().mean() / ((other - p.fake).abs().mean() + 1e-5)


if __name__ == "__main__":
    data, run_dir, steps = sys.argv[1:]
    run = distgan.train("tiny", data, run_dir, {"train.steps": int(steps)}, g_terms={"mode_seeking": mode_seeking})

    generator = distgan.load_generator(run.dir)
    images = generator(torch.randn(16, generator.z_dim), torch.zeros(16, dtype=torch.int64))
    print(f"The pixels of the first class vary by {images.std(0).mean():.3f}.")
