import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

from distgan.config.data import DataSettings
from distgan.core.errors import UserError
from distgan.data.loading.dataset import open_dataset
from distgan.data.loading.prior import ConditionPrior
from distgan.data.loading.stream import Stream
from distgan.data.packing.pack import pack
from distgan.data.shards.manifest import check_data_present
from distgan.runtime.ranks import Runtime
from tests.data.making import numbered, take, write_files


def dataset(path, **settings):
    return open_dataset(DataSettings(path=str(path), **settings))


def test_epochs_are_whole_and_fresh(packed):
    numbers, classes = take(packed, 13, batch=16)
    first, second = numbers.ravel()[:103], numbers.ravel()[103:206]
    assert sorted(first) == sorted(second) == list(range(103))
    assert (first == second).sum() < 10
    np.testing.assert_array_equal(classes, numbers % 3)
    assert (take(packed, 13, batch=16, seed=1)[0] == numbers).mean() < 0.1


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize(("ranks", "options"), [(2, {}), (4, {"resident": True}), (1, {"workers": 3})])
def test_a_resume_gives_the_same_global_batches_however_they_are_read(packed, ranks, options, balanced):
    common = {"batch": 16, "per_item": 2, "balanced": balanced}
    alone = take(packed, 9, **common)
    shares = [take(packed, 6, rank=rank, ranks=ranks, start=96, **common, **options) for rank in range(ranks)]
    for whole, parts in zip(alone, zip(*shares, strict=True), strict=True):
        np.testing.assert_array_equal(np.concatenate(parts, axis=2), whole[3:])


def test_more_workers_than_samples_and_a_batch_larger_than_the_set(tmp_path):
    pack(write_files(tmp_path / "in", {"0.png": numbered(0), "1.png": numbered(1)}), tmp_path / "out", 8)
    numbers, conditions = take(tmp_path / "out", 2, batch=4, ranks=4, workers=2)
    assert numbers.shape == (2, 1, 1)
    assert (conditions.dtype, conditions.sum()) == (np.int64, 0)
    assert take(tmp_path / "out", 1, batch=8)[0].sum() == 4


def test_the_prior_is_what_the_stream_gives(tmp_path):
    files = {f"{'a' if n else 'b'}/{n}.png": numbered(n) for n in range(10)}
    pack(write_files(tmp_path / "in", files), tmp_path / "out", 8)
    for balanced, expected in ((False, [0.9, 0.1, 0]), (True, [0.5, 0.5, 0])):
        classes = take(tmp_path / "out", 1, batch=40, balanced=balanced)[1]
        prior = ConditionPrior.from_tensors(dataset(tmp_path / "out", classes=3).condition_prior(balanced).tensors())
        drawn = prior.draw(4000, torch.Generator().manual_seed(0))
        np.testing.assert_allclose(np.bincount(classes.ravel(), minlength=3) / 40, expected)
        np.testing.assert_allclose(np.bincount(drawn, minlength=3) / 4000, expected, atol=0.03)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(
    ("kind", "row"), [("vector", lambda n: [n + 0.5, -n / 4]), ("multilabel", lambda n: [n % 2, n // 4])]
)
def test_vectors_and_labels_stay_with_their_images(tmp_path, kind, row, resident):
    (tmp_path / "t.csv").write_text("file,p,q\n" + "".join(f"{n}.png,{row(n)[0]},{row(n)[1]}\n" for n in range(8)))
    photos = write_files(tmp_path / "in", {f"{n}.png": numbered(n) for n in range(8)})
    assert pack(photos, tmp_path / "out", 8, labels=tmp_path / "t.csv").spec.condition.kind == kind
    numbers, conditions = take(tmp_path / "out", 2, resident=resident)
    assert conditions.dtype == np.float32
    assert conditions.reshape(8, 2).tolist() == [row(n) for n in numbers.ravel()]
    assert sorted(dataset(tmp_path / "out").condition_prior(False).rows.tolist()) == sorted(map(row, range(8)))
    assert take(tmp_path / "out", 1, condition="none", resident=resident)[1].tolist() == [[[0] * 4]]
    with pytest.raises(UserError, match=r"data\.balanced=false"):
        dataset(tmp_path / "out", balanced=True)


def test_size_channels_and_classes_of_the_settings(packed, capsys):
    settings = DataSettings(path=str(packed), size=16, channels=1, classes=5)
    opened = open_dataset(settings)
    assert capsys.readouterr().err.count("fitted to 16x16") == 1
    assert opened.spec.condition.names == ("c0", "c1", "c2", "3", "4")
    with Stream(opened, settings, Runtime(torch.device("cpu")), seed=0, batch_size=4) as stream:
        assert next(stream)[0].shape == (1, 4, 16, 16, 1)
        assert stream.resident and stream.waited > 0 and "--size 16" in stream.advice()
    with pytest.raises(UserError, match="has 3 classes"):
        dataset(packed, classes=2)


def test_the_fingerprint_survives_a_move(packed, tmp_path):
    assert dataset(shutil.copytree(packed, tmp_path / "a {b} [c]")).fingerprint == dataset(packed).fingerprint


@pytest.mark.parametrize("name", ["shard-000001.tar", "index.bin"])
@pytest.mark.parametrize("harm", ["cut", "removed", "zeroed", "one bit", "label"])
def test_harm_to_a_packed_set_is_named(packed, tmp_path, name, harm):
    path = shutil.copytree(packed, tmp_path / "copy") / name
    data = bytearray(path.read_bytes())
    if harm == "zeroed":
        data[2048:] = bytes(len(data) - 2048)
    data[{"one bit": 600, "label": 1536}.get(harm, 0)] ^= harm in ("one bit", "label")
    path.unlink() if harm == "removed" else path.write_bytes(data[:2048] if harm == "cut" else data)
    with pytest.raises(UserError, match=name):
        take(path.parent, 1, batch=103, workers=int(harm == "one bit"))
    if harm in ("cut", "removed") and name != "index.bin":
        with pytest.raises(UserError, match=name):
            check_data_present(path.parent)


def test_a_killed_worker_is_an_error(packed):
    settings, before = DataSettings(path=str(packed), workers=2, resident=False), set(psutil.Process().children())
    with Stream(open_dataset(settings), settings, Runtime(torch.device("cpu")), seed=0, batch_size=4) as stream:
        workers = set(psutil.Process().children()) - before
        next(iter(workers)).kill()
        with pytest.raises(UserError, match="killed by SIGKILL"):
            for _ in range(1000):
                next(stream)
    assert not any(worker.is_running() for worker in workers)


TRAINER = """
import signal, sys, torch
from distgan.config.data import DataSettings
from distgan.data.loading.dataset import open_dataset
from distgan.data.loading.stream import Runtime, Stream
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
settings = DataSettings(path=sys.argv[1], workers=2, resident=False)
stream = Stream(open_dataset(settings), settings, Runtime(torch.device("cpu")), seed=0, batch_size=4)
print(flush=True)
input()
print(sum(len(next(stream)[0]) for _ in range(50)))
"""


def test_workers_outlast_the_jobs_signals_and_an_unclosed_stream_still_exits(packed):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    trainer = psutil.Popen([sys.executable, "-c", TRAINER, packed], start_new_session=True, text=True, **pipes)
    trainer.stdout.readline()
    workers = trainer.children()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        os.killpg(trainer.pid, number)
    assert trainer.communicate("\n", timeout=300) == ("50\n", "")
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)


def test_a_busy_worker_does_not_outlive_a_killed_parent():
    code = "import os, time; from distgan.data.loading.workers import *\n"
    code += "w = Workers(time.sleep, 1); w.submit(0).result()\n"
    code += "w.submit(10**4); time.sleep(0.2); os.kill(os.getpid(), 9)"
    # The worker shares the pipe, which therefore closes only when it has gone.
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=300).returncode == -signal.SIGKILL


@pytest.mark.gpu
@pytest.mark.parametrize("resident", [False, True])
def test_batches_reach_the_gpu_unchanged(packed, resident):
    settings = DataSettings(path=str(packed), workers=2, resident=resident)
    with Stream(open_dataset(settings), settings, Runtime(torch.device("cuda")), seed=0, batch_size=4) as stream:
        images = torch.stack([next(stream)[0] for _ in range(60)])
    assert images.is_cuda
    np.testing.assert_array_equal(images[..., 0, 0, 0].cpu(), take(packed, 60)[0])
