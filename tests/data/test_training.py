"""Awkward data through the real command."""

import json

from tests.data.making import numbered, write_tar
from tests.helpers import distgan


def test_one_foreign_shard_of_103_odd_images_trains_on_two_ranks(tmp_path):
    files = {}
    for n in range(103):
        files |= {f"{n}.png": numbered(n, *((48, 48) if n % 2 else (64, 16))), f"{n}.cls": b"%d" % (n // 40)}
    shard = write_tar(tmp_path / "train.tar", files)
    data = [f"data.path={shard}", "data.workers=4", "data.resident=false"]
    steps = ["train.steps=8", "train.batch_size=16", "train.bn_group=4", "train.micro_batch=4", "log.every=4"]
    done = distgan("train", "tiny", *data, *steps, f"run.dir={tmp_path / 'run'}", ranks=2)
    assert done.stderr.count("mixed sizes") == 1
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 8 and 0 <= last["data_wait"] <= 1
