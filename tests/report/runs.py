"""Run folders as training leaves them, with invented numbers."""

import json
import math

import numpy as np
from PIL import Image

from distgan.config.loading import load_settings, to_yaml
from tests.snapshots.making import ANIMALS, make_snapshot

LINE = (
    '{"step": %d, "d_loss": %.5f, "g_loss": %.5f, "real_logit": 0.6, "fake_logit": -0.7, "g_sigma_max": %.4f, '
    '"d_sigma_max": %.4f, "seconds": %.2f, "images_per_second": %.1f, "data_wait": 0.02}\n'
)


def make_run(folder, steps=200, names=ANIMALS, overrides=(), protocol="clean", seed=0):
    """Half a second a step, one restart halfway, a spike in D's loss at a third, and four scores."""
    for name in ("samples", "eval"):
        (folder / name).mkdir(parents=True)
    (folder / "config.yaml").write_text(to_yaml(load_settings("tiny", [f"train.steps={steps}", *overrides])))
    (folder / "status.json").write_text(json.dumps({"state": "running", "step": steps}))
    attempts = [{"step": step, "job_id": str(4700 + step), "world_size": 2} for step in (0, steps // 2)]
    (folder / "attempts.jsonl").write_text("".join(json.dumps(attempt) + "\n" for attempt in attempts))

    step, random = np.arange(1, steps + 1), np.random.default_rng(seed)
    jitter, share = random.normal(size=(3, steps)), step / steps
    d_loss = np.where(step == steps // 3, 2.5, 2 - share**0.5 + 0.05 * jitter[0])
    columns = [
        step,
        d_loss,
        share + seed + 0.1 * jitter[1],
        1 + 40 * share**2,
        1 + share,
        step / 2,
        900 + 9 * jitter[2],
    ]
    with (folder / "metrics.jsonl").open("w") as log:
        log.writelines(LINE % row for row in zip(*(column.tolist() for column in columns), strict=True))

    for quarter in (1, 2, 3, 4):
        at = steps * quarter // 4
        Image.new("RGB", (300, 200), (60 * quarter, 90, 90)).save(folder / "samples" / f"{at}.png")
        classes = [
            {"name": name, "count": 50, "real_count": 40, "fid": 30.0 + index, "floor": 25.0, "diversity": None}
            for index, name in enumerate(names)
        ]
        result = {"step": at, "fid": (240 + 99 * seed) / quarter**2, "is": math.pi, "protocol": protocol, "count": 5000}
        (folder / "eval" / f"{at}.json").write_text(json.dumps(result | {"classes": classes}))
    make_snapshot(folder / "snapshots" / str(steps), names=names, size=8, step=steps)
    return folder
