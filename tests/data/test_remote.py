import json
import os
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from contextlib import suppress
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest

from distgan.config.data import DataSettings
from distgan.data import order, remote, stream
from distgan.data.cache import Cache
from distgan.data.dataset import open_dataset
from distgan.data.reader import Batches, Reader
from distgan.errors import UserError
from tests.data.making import take
from tests.data.servers import Files, Relay, serving
from tests.helpers import HUB_DEFAULTS, REPOSITORY, free_port, run

SHARDS = "shard-{000000..000002}.tar"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def cached_bytes(tmp_path):
    return sum(path.stat().st_size for path in (tmp_path / "cache/shards").glob("*") if path.is_file())


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["", "manifest.json", SHARDS])
def test_http_with_dropped_connections(packed, name, ranges):
    with serving(Files, folder=packed, ranges=ranges, fail_every=3) as server:
        remote_batches = take(f"{server.url}/{name}", 7, batch=16, workers=2 if ranges and not name else 0)
    np.testing.assert_array_equal(remote_batches, take(packed / name, 7, batch=16))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_set_that_fits_the_cache_is_fetched_once(packed, ranges):
    with serving(Files, folder=packed, ranges=ranges) as server:
        take(server.url, 20, batch=16)
        take(server.url, 20, batch=16)
    assert sum(name.endswith(".tar") for name in server.log) == 3


@pytest.mark.parametrize(("ranges", "limit"), [(True, 0), (False, 100_000)])
def test_a_cache_smaller_than_the_set(packed, tmp_path, ranges, limit):
    with serving(Files, folder=packed, ranges=ranges) as server:
        np.testing.assert_array_equal(take(server.url, 2, batch=16, cache_gb=limit / 1e9), take(packed, 2, batch=16))
    assert cached_bytes(tmp_path) <= limit


def test_windows_keep_a_bounded_cache_useful(packed, tmp_path, monkeypatch):
    monkeypatch.setattr(order, "RUN_BYTES", 9000)
    shuffled, limit = order.Shuffled(103, 4, 0, window_runs=4), 100_000
    with serving(Files, folder=packed) as server:
        reader = Reader(open_dataset(DataSettings(path=server.url)).shards, Cache(limit))
        for window in range(shuffled.windows):
            reader.warm(shuffled.landmarks(window))
            fetched = len(server.log)
            Batches(reader, 8, 3)(shuffled.samples(np.arange(103)[window * shuffled.window :][: shuffled.window]))
            assert len(server.log) == fetched and cached_bytes(tmp_path) <= limit
    assert fetched < 40


def test_a_stream_of_several_windows(packed, monkeypatch):
    monkeypatch.setattr(order, "RUN_BYTES", 9000)
    monkeypatch.setattr(stream.Shuffled, "__init__", partialmethod(stream.Shuffled.__init__, window_runs=4))
    with serving(Files, folder=packed) as server:
        np.testing.assert_array_equal(take(server.url, 30, cache_gb=1e-4), take(packed, 30))


def test_a_spoilt_cache_heals(packed, tmp_path):
    with serving(Files, folder=packed) as server:
        expected = take(server.url, 1, batch=103)
        for path in filter(Path.is_file, (tmp_path / "cache/shards").iterdir()):
            os.truncate(path, 100)
        np.testing.assert_array_equal(take(server.url, 1, batch=103), expected)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("harm", ["cut", "changed", "removed"])
def test_harm_after_the_start_is_named(packed, tmp_path, harm, ranges):
    path = shutil.copytree(packed, tmp_path / "copy") / "shard-000001.tar"
    with serving(Files, folder=path.parent, ranges=ranges) as server:
        opened = open_dataset(DataSettings(path=server.url))
        data = path.read_bytes()
        path.unlink() if harm == "removed" else path.write_bytes(data[:20480] if harm == "cut" else data[::-1])
        with pytest.raises(UserError, match=r"shard-000001\.tar"):
            Batches(Reader(opened.shards, opened.cache), 8, 3)(np.arange(103))
        with pytest.raises(UserError, match=r"shard-000001\.tar"):
            take(f"{server.url}/{SHARDS}", 1)


def test_signed_urls_work_and_stay_secret(packed, monkeypatch, caplog):
    monkeypatch.setattr(remote, "ATTEMPTS_AT_START", 2)
    with serving(Files, folder=packed, token="?sig=hush%2Fhush") as server:
        assert take(f"{server.url}/?sig=hush%2Fhush", 1)[0].shape == (1, 1, 4)
        for url in (
            f"{server.url}/gone.tar?sig=hush%2Fhush",
            f"{server.url}/?sig=hush",
            f"{server.url}/{SHARDS}?sig=hush",
        ):
            with pytest.raises(UserError, match=r"127\.0\.0\.1") as caught:
                take(url, 1)
            assert "hush" not in str(caught.value)
        server.fail_every = 1
        with pytest.raises(UserError, match="2 attempts") as caught:
            take(server.url.replace("//", "//me:hush@") + "/?sig=hush%2Fhush", 1)
        assert "hush" not in str(caught.value)
    assert "hush" not in caplog.text


def test_a_folder_without_shards(tmp_path):
    with serving(Files, folder=tmp_path) as server, pytest.raises(UserError, match="neither a manifest"):
        take(f"{server.url}/", 1)


def take_elsewhere(paths, environment):
    """In a new process, since clients read their environment once."""
    code = "import sys; from tests.data.making import take\n"
    code += "for path in sys.argv[1:]: print(take(path, 7, batch=16, workers=int(path[-1] == '/'))[0].tolist())"
    return list(map(json.loads, run([sys.executable, "-c", code, *paths], environment, REPOSITORY).stdout.splitlines()))


@pytest.fixture
def minio(tmp_path):
    if not shutil.which("minio"):
        pytest.skip("needs the `minio` server (conda-forge: minio-server)")
    port = free_port()
    settings = {
        "MINIO_ROOT_USER": "dummy",
        "MINIO_ROOT_PASSWORD": "dummy-secret",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [
        "minio",
        "server",
        "--quiet",
        "--address",
        f"127.0.0.1:{port}",
        "--certs-dir",
        tmp_path / "certs",
        tmp_path / "s3",
    ]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/minio/health/cluster"):
                    break
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def test_s3_with_dropped_connections(packed, minio):
    s3fs = pytest.importorskip("s3fs")
    store = s3fs.S3FileSystem(key="dummy", secret="dummy-secret", endpoint_url=f"http://127.0.0.1:{minio}")
    store.mkdir("bucket")
    store.put(f"{packed}/", "bucket/set/", recursive=True)
    with serving(Relay, target=minio) as relay:
        environment = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
        environment |= {"AWS_ENDPOINT_URL": relay.url, "AWS_EC2_METADATA_DISABLED": "true"}
        found = take_elsewhere(["s3://bucket/set/", "s3://bucket/set/*.tar"], environment)
    assert found == [take(packed, 7, batch=16)[0].tolist()] * 2
    assert len(relay.log) > 6


class Hub(Files):
    """The few routes of the Hub that its file system asks for."""

    def entries(self):
        paths = sorted(Path(self.server.folder).iterdir())
        return [{"type": "file", "path": path.name, "size": path.stat().st_size, "oid": path.name} for path in paths]

    def answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def do_GET(self):
        if self.path.startswith("/api/"):
            return self.answer(self.entries() if "/tree/" in self.path else {"id": "lab/set", "sha": "0" * 40})
        self.path = self.path.rpartition("/")[2]
        super().do_GET()

    def do_POST(self):
        asked = urllib.parse.unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.answer([entry for entry in self.entries() if entry["path"] in asked])


def test_hub_urls(packed, tmp_path):
    with serving(Hub, folder=packed) as server:
        environment = {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "hf", "HF_TOKEN": "dummy", **HUB_DEFAULTS}
        found = take_elsewhere(["hf://datasets/lab/set", "hf://datasets/lab/set/*.tar"], environment)
    assert found == [take(packed, 7, batch=16)[0].tolist()] * 2
