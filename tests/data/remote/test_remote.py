import errno
import io
import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest

from distgan.config.data import DataSettings
from distgan.core.errors import PassingFault, UserError
from distgan.data.loading import order, stream
from distgan.data.loading.dataset import open_dataset
from distgan.data.loading.reader import Batches, Reader
from distgan.data.remote import fetching as remote
from distgan.data.remote import hub_files
from distgan.data.remote.cache import Cache
from distgan.data.remote.locations import shown
from tests.data.making import take, write_files
from tests.data.servers import Files, Hub, Relay, serving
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
        reader = Reader(open_dataset(DataSettings(path=server.url, cache_gb=limit / 1e9)).shards)
        for window in range(shuffled.windows):
            reader.warm(shuffled.run_starts(window))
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
            Batches(Reader(opened.shards), 8, 3)(np.arange(103))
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


@pytest.mark.parametrize(
    ("url", "safe"),
    [
        ("https://me:hush@host:81/a.tar?sig=hush&se=1", "https://host:81/a.tar"),
        ("https://me@lab.org:hu/sh?@host/a.tar?hush", "https://host/a.tar"),
        ("https://hush@host/my set/a.tar?-x=hush@hush", "https://host/my set/a.tar"),
        ("s3://KEY:hu/sh@bucket/a.tar?X-Amz-Signature=hush", "s3://bucket/a.tar"),
        ("s3://bucket/a-??.tar", "s3://bucket/a-??.tar"),
        ("http://host:81/me@lab/a.tar", "http://host:81/me@lab/a.tar"),
        ("hf://datasets/lab/set@v1/a.tar", "hf://datasets/lab/set@v1/a.tar"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, safe):
    assert shown(url) == safe


@pytest.mark.parametrize(
    ("target", "asked"),
    [("/index.bin?sig=a%2Fb%3Ac%7E", "/index.bin?sig=a%2Fb%3Ac%7E"), ("/index.bin?a b#c", "/index.bin?a%20b")],
)
def test_a_redirect_keeps_its_signature(packed, target, asked):
    class Redirecting(Hub):
        def do_GET(self):
            return self.answer(302, {}, {"Location": target}) if self.path == "/moved" else Files.do_GET(self)

    with serving(Redirecting, folder=packed, token=asked) as server:
        assert remote.read(f"{server.url}/moved") == (packed / "index.bin").read_bytes()


def failure(name, base=Exception, text="", **attributes):
    return type(name, (base,), attributes)(text)


def s3_failure(code, status):
    s3fs, errors = pytest.importorskip("s3fs"), pytest.importorskip("botocore.exceptions")
    response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return s3fs.errors.translate_boto_error(errors.ClientError(response, "GetObject"))


@pytest.mark.parametrize(
    ("make", "lasts"),
    [
        (lambda: failure("HttpError", code=401), True),  # these six as in gcsfs.retry and google.auth.exceptions
        (lambda: OSError("Forbidden: b/bucket/o\nno storage.objects.get access"), True),
        (lambda: ValueError("Bucket is requester pays. Set `requester_pays=True`"), True),
        (lambda: failure("RefreshError", retryable=False), True),
        (lambda: failure("RefreshError", retryable=True), False),
        (lambda: failure("HttpError", code=429), False),
        (lambda: s3_failure("AccessDenied", 403), True),
        (lambda: s3_failure("InvalidToken", 400), True),
        (lambda: s3_failure("SlowDown", 503), False),
    ],
)
def test_a_refusal_is_not_repeated_and_an_outage_is(make, lasts, monkeypatch):
    errors = [make(), make()]

    class Store:
        def cat_file(self, *_, **__):
            raise errors.pop()

    monkeypatch.setattr(remote, "_filesystem", lambda _: Store())
    with pytest.raises(remote.Absent if lasts else PassingFault, match="refused" if lasts else "2 attempts"):
        remote.read("gs://bucket/a.tar", attempts=2)
    assert len(errors) == lasts


@pytest.mark.parametrize("evictions", [2, 100])
def test_a_piece_that_another_node_evicts_is_fetched_again(packed, monkeypatch, evictions):
    class Evicted(io.BytesIO):
        def read(self, _):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    def add(cache, *arguments):
        file = real_add(cache, *arguments)
        return Evicted() if len(server.log) <= evictions and not file.close() else file

    real_add, numbers = Cache.add, np.arange(30)
    local = open_dataset(DataSettings(path=str(packed)))
    with serving(Files, folder=packed) as server:
        opened = open_dataset(DataSettings(path=server.url))
        server.log.clear()
        monkeypatch.setattr(Cache, "add", add)
        read = Batches(Reader(opened.shards), 8, 3)
        if evictions == 100:
            with pytest.raises(PassingFault, match="DISTGAN_CACHE"):
                read(numbers)
        else:
            np.testing.assert_array_equal(read(numbers)[0], Batches(Reader(local.shards), 8, 3)(numbers)[0])
            assert server.log == ["shard-000000.tar"] * 3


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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `hub.folder`, to this process and to those that it starts."""
    from huggingface_hub import HfFileSystem, constants

    with serving(Hub, folder=tmp_path / "set") as server:
        settings = {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "hf", "HF_TOKEN": "dummy", **HUB_DEFAULTS}
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        for name, value in {"ENDPOINT": server.url, "HF_HUB_DISABLE_TELEMETRY": True, **HUB_DEFAULTS}.items():
            monkeypatch.setattr(constants, name, value)
        HfFileSystem.clear_instance_cache()
        remote._filesystem.cache_clear()
        yield server


@pytest.mark.parametrize(
    ("name", "revision"), [("set/a b", "main"), ("set@refs/pr/1/a b/*.tar", "refs%2Fpr%2F1"), ("set@v1/**", "v1")]
)
def test_hub_urls(packed, hub, name, revision):
    shutil.copytree(packed, hub.folder / "a b")
    hub.revision = revision
    np.testing.assert_array_equal(take(f"hf://datasets/lab/{name}", 7, batch=16), take(packed, 7, batch=16))
    assert len(hub.calls) == 2  # the repository and one page; the readers add none


def test_the_hub_s_refusal_is_named(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "another")
    with pytest.raises(remote.Absent, match="refused"):
        take("hf://datasets/lab/set", 1)


@pytest.mark.parametrize("pattern", ["*/*.tar", "{0..31}/{0..31}.tar", "{0..31}/*.tar"])
def test_all_ranks_share_one_listing_of_the_hub(hub, pattern, monkeypatch):
    def describe_as_a_new_rank():
        remote._filesystem.cache_clear()
        return {url: remote.describe(url)[0] for url in remote.find_shards(f"hf://datasets/lab/set/{pattern}")}

    monkeypatch.setenv("WORLD_SIZE", "3")
    sizes = {f"{number // 32}/{number % 32}.tar": number for number in range(1024)}
    write_files(hub.folder, {name: bytes(size) for name, size in sizes.items()})
    for _ in range(3):
        assert describe_as_a_new_rank() == {f"hf://datasets/lab/set/{name}": size for name, size in sizes.items()}
    assert len(hub.calls) == 3  # the repository, and two pages

    (hub.folder / "0/0.tar").write_bytes(b"changed")
    monkeypatch.setattr(hub_files, "STARTED", time.time())  # the next command
    assert describe_as_a_new_rank()["hf://datasets/lab/set/0/0.tar"] == 7
