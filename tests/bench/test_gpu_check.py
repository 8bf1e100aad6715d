"""What `make gpu-check` is built from. docs/gpu.md says how to rehearse the whole of it."""

import json
import os
import sys
import time

import psutil
import pytest

from benchmarks.gpu import bundles, results
from benchmarks.gpu.kit import needed_packages


@pytest.mark.parametrize("mishap", [None, "lacks", "damaged"])
def test_a_bundle_is_unpacked_only_when_it_has_arrived_whole(mishap, tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "PART_BYTES", 20_000)
    source, kit, node = tmp_path / "weights", tmp_path / "kit", tmp_path / "node"
    for _ in range(2):  # the second replaces the first
        source.write_bytes(os.urandom(50_000))
        parts = bundles.write_bundle("inception", {"folder/weights": source}, kit)
    assert len(parts) > 2 and sorted(kit.iterdir()) == parts and max(part.stat().st_size for part in parts) == 20_000
    if mishap:
        parts[1].unlink() if mishap == "lacks" else parts[1].write_bytes(bytes(20_000))
        (problem,) = bundles.unpack_bundles(kit, node)
        assert mishap in problem and not node.exists()
    else:
        assert not bundles.unpack_bundles(kit, node)
        assert (node / "folder/weights").read_bytes() == source.read_bytes()


def test_the_kit_has_what_the_checks_import_and_nothing_of_torch():
    names = {pin.partition("==")[0] for pin in needed_packages("3.12", "x86_64", ["numpy"])}
    assert {"pydantic-core", "aiohttp", "execnet", "setuptools", "clean-fid"} <= names
    assert not {name for name in names if name.startswith(("numpy", "torch", "nvidia", "triton"))}


def test_results_are_on_disk_while_a_check_runs_and_its_processes_end_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "GRACE_SECONDS", 1)
    found = results.Results(tmp_path / "found.json", tmp_path, {"device": "none"})
    stubborn = (
        "import os, signal, time; signal.signal(15, signal.SIG_IGN); os.fork() or print(os.getpid()); time.sleep(600)"
    )

    def findings(output):
        if json.loads(found.path.read_text())["checks"]["slow"].get("child"):
            found.interrupted.set()
        return {"child": output.strip()}

    assert found.run("quick", [sys.executable, "-c", "pass"], time.time() + 600)
    assert not found.run("absent", [tmp_path / "nothing"], time.time() + 600)
    assert not found.run("late", [sys.executable, "-c", "pass"], time.time())
    assert not found.run("slow", [sys.executable, "-c", stubborn], time.time() + 600, findings)
    checks = json.loads(found.path.read_text())["checks"]
    assert [check["state"] for check in checks.values()] == ["passed", "failed", "out of time", "out of time"]
    for _ in range(600):
        try:
            if psutil.Process(int(checks["slow"]["child"])).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.1)
    pytest.fail("the child outlived its check")
