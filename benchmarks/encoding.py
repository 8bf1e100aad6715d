"""Encoding as `pack --latents` does it, against a plain diffusers loop under autocast at its best batch size."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from distgan.bench.inputs import write_random_vae
from distgan.runtime.precision import autocast, choose_precision
from distgan.runtime.ranks import start_runtime
from distgan.vae.files import find_vae
from distgan.vae.networks import Encoder, load_plain

IMAGENET = 1_281_167


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vae", help="by default one shaped like Stable Diffusion's, with random weights")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--count", type=int, help="images in a round; by default 256 on a GPU and 8 on a CPU")
    parser.add_argument("--rounds", type=int, default=3)
    options, device = parser.parse_args(), start_runtime().device
    count, on_cpu = options.count or (8 if device.type == "cpu" else 256), device.type == "cpu"
    with tempfile.TemporaryDirectory() as folder:
        if not options.vae:
            write_random_vae(Path(folder), width=None)  # a GPU node may have no network
        files = find_vae(options.vae or folder)
        plain, short, long = load_plain(files).to(device), Encoder(files, device), Encoder(files, device)
    long.prepare_for(2 * IMAGENET * options.size**2)
    precision = choose_precision("auto", device)
    images = torch.randint(256, (count, options.size, options.size, 3), dtype=torch.uint8)

    def plain_loop(batch_size: int) -> torch.Tensor:
        parts = []
        for batch in images.split(batch_size):
            with torch.no_grad(), autocast(device, precision):
                latent = plain.encode(batch.to(device).permute(0, 3, 1, 2).contiguous() / 127.5 - 1).latent_dist
            parts.append(torch.cat([latent.mean, latent.std], 1).permute(0, 2, 3, 1))
        return torch.cat(parts)

    cases: dict[str, Callable[[], torch.Tensor]] = {
        f"diffusers, batches of {size}": partial(plain_loop, size) for size in ((1, 4) if on_cpu else (16, 64))
    }
    cases |= {"distgan": partial(short, images)} | (
        {"distgan, compiled": partial(long, images)} if long.compiled else {}
    )
    clock = time.process_time if on_cpu and torch.get_num_threads() == 1 else time.perf_counter
    seconds, results = dict.fromkeys(cases, float("inf")), {}
    for _ in range(options.rounds):  # the best counts, so the first also warms up
        for name, encode in cases.items():
            began = clock()
            results[name] = encode().float().cpu()
            seconds[name] = min(seconds[name], (clock() - began) / count)
    best = min((name for name in cases if name.startswith("diffusers")), key=seconds.__getitem__)
    print(f"{options.size} px, {precision}, {device.type}")
    for name in cases:
        error = (results[name] - results[best]).norm() / results[best].norm()
        ratio = seconds[best] / seconds[name]
        print(f"{name:<26}{1000 * seconds[name]:9.2f} ms an image {ratio:6.2f}×   relative difference {error:.1e}")


if __name__ == "__main__":
    main()
