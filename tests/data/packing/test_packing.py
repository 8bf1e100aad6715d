import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
from contextlib import redirect_stderr

import numpy as np
import pytest
import webdataset
from PIL import Image, PngImagePlugin

from distgan.cli import data as commands
from distgan.config.data import DataSettings
from distgan.core.errors import UserError
from distgan.core.files import locked
from distgan.data.images.contact_sheet import is_contact_sheet
from distgan.data.images.fitting import decode, fit
from distgan.data.loading.dataset import open_dataset
from distgan.data.packing import pack as packing
from distgan.data.packing import staging
from distgan.data.packing.pack import pack
from distgan.data.shards.manifest import check_data_present
from distgan.data.sources.registry import open_source
from tests.data.making import class_files, contents, encoded, numbered, numbers_of, take, write_files
from tests.helpers import distgan, refusal, run


def test_stock_webdataset_reads_the_shards(packed):
    shards = sorted(map(str, packed.glob("*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8").to_tuple("png", "cls"))
    numbers = numbers_of([image for image, _ in samples])
    assert sorted(numbers) == list(range(103))
    assert [label for _, label in samples] == [number % 3 for number in numbers]
    assert len({label for _, label in samples[:10]}) == 3


@pytest.mark.parametrize("encoding", ["raw", "png"])
def test_lossless_encodings_keep_the_fitted_pixels(tmp_path, imagenet_sample, encoding):
    pack(imagenet_sample, tmp_path / "out", 48, encoding=encoding, workers=0)
    stored = {item.condition: decode(item) for item in open_source(tmp_path / "out").items()}
    for item in open_source(imagenet_sample).items():
        np.testing.assert_array_equal(stored[item.condition], fit(decode(item), 48, 3))


def test_the_bytes_depend_on_neither_workers_nor_place(tmp_path, packed):
    shutil.copytree(packed.parent / "photos", tmp_path / "copy")
    pack(tmp_path / "copy", tmp_path / "out", 8, shard_size=40, workers=3)
    assert contents(tmp_path / "out") == contents(packed)


@pytest.mark.parametrize("encoding", ["raw", "png", "jpg"])
def test_grey_sets_get_one_channel_and_mixed_sets_three(tmp_path, encoding):
    grey = {"a.png": encoded(Image.new("L", (64, 16), 90))}
    assert pack(write_files(tmp_path / "in", grey), tmp_path / "grey", 8, encoding=encoding).spec.channels == 1
    pack(write_files(tmp_path / "in", {"b.png": numbered(1)}), tmp_path / "mixed", 8, encoding=encoding)
    with tarfile.open(tmp_path / "mixed/shard-000000.tar") as tar:
        assert [Image.open(tar.extractfile(member)).mode for member in tar] == ["RGB", "RGB"]


def test_damaged_files_are_all_named_and_left_out_only_on_request(tmp_path):
    photos = write_files(tmp_path / "in", class_files(6) | {"c0/cut.png": numbered(0)[:45], "c1/empty.jpg": b""})
    (photos / "c2/gone.png").symlink_to("nowhere")
    with pytest.raises(UserError, match=r"(?s)c0/cut\.png.*c1/empty\.jpg.*c2/gone\.png.*--skip-damaged"):
        pack(photos, tmp_path / "new/out", 8)
    assert not (tmp_path / "new").exists()
    manifest = pack(photos, tmp_path / "out", 8, skip_damaged=True)
    assert (manifest.class_counts, len(manifest.left_out)) == ((2, 2, 2), 3)


KILLED_PACK = """
import os, sys
from distgan.data.packing import destination
from distgan.data.packing import pack as packing
from distgan.data.packing import staging
def die(*_): os.kill(os.getpid(), 9)
if sys.argv[3] == "encoding":
    append = staging.Staging.append
    staging.Staging.append = lambda self, *rest: die() if self.count > 50 else append(self, *rest)
else:
    destination.write_json = die
packing.pack(sys.argv[1], sys.argv[2], 8, shard_size=40, workers=0)
"""


@pytest.mark.parametrize("moment", ["encoding", "publishing"])
def test_a_killed_pack_is_refused_and_then_goes_on(tmp_path, packed, monkeypatch, moment):
    photos, out = packed.parent / "photos", tmp_path / "out"
    assert subprocess.run([sys.executable, "-c", KILLED_PACK, photos, out, moment]).returncode == -signal.SIGKILL
    for path in [out, *[out / "*.tar"] * (moment == "publishing")]:
        for opener in (check_data_present, open_source, lambda path: take(path, 1)):
            with pytest.raises(UserError, match="partly packed"):
                opener(path)
    os.truncate(out / ".packing/images", (out / ".packing/images").stat().st_size - 5)
    with open(out / ".packing/journal", "ab") as journal:
        journal.write(b"torn")
    calls, encode = [], staging.encode
    monkeypatch.setattr(staging, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    pack(photos, out, 8, shard_size=40, workers=0)
    assert contents(out) == contents(packed)
    assert 0 < len(calls) < 55


def test_a_changed_source_starts_anew(tmp_path):
    photos, out = write_files(tmp_path / "in", class_files(103)), tmp_path / "out"
    subprocess.run([sys.executable, "-c", KILLED_PACK, photos, out, "encoding"])
    write_files(photos, {"c0/0.png": numbered(999)})
    pack(photos, out, 8, workers=0)
    assert sorted(take(out, 1, batch=103)[0].ravel()) == [*range(1, 103), 999]


def test_nothing_is_overwritten_unasked(tmp_path):
    photos, out = write_files(tmp_path / "in", class_files(6)), tmp_path / "out"
    first = pack(photos, out, 8, shard_size=2)
    before = contents(out)
    assert pack(photos, out, 8) == first
    write_files(photos, {"c0/0.png": numbered(50)})
    with pytest.raises(UserError, match="--overwrite"):
        pack(photos, out, 8)
    with pytest.raises(UserError, match="other files"):
        pack(photos, photos, 8, overwrite=True)
    write_files(photos, {"c0/bad.png": b"x"})
    with pytest.raises(UserError, match="damaged"):
        pack(photos, out, 8, overwrite=True)
    assert contents(out) == before
    fingerprint = open_dataset(DataSettings(path=str(out))).fingerprint
    pack(photos, out, 8, overwrite=True, skip_damaged=True)
    assert sorted(contents(out)) == ["index.bin", "manifest.json", "shard-000000.tar"]
    assert open_dataset(DataSettings(path=str(out))).fingerprint != fingerprint


def test_only_recorded_files_are_replaced(tmp_path):
    photos, out = write_files(tmp_path / "in", class_files(6)), tmp_path / "out"
    pack(photos, out, 8, shard_size=3)
    mine = {"shard-000002.tar": b"mine", "shard-000009.tar": b"mine", "contact-sheet.png": numbered(1)}
    before = contents(write_files(out, mine))
    with pytest.raises(UserError, match=r"would replace shard-000002\.tar"):
        pack(photos, out, 8, shard_size=2, overwrite=True)
    assert contents(out) == before
    for size in (9, 10):
        pack(photos, out, size, overwrite=True, show=print)
    assert contents(out).items() >= mine.items()
    assert contents(out).keys() - mine == {"index.bin", "manifest.json", "shard-000000.tar", "contact-sheet-2.png"}


@pytest.mark.parametrize("names", [[".packing/notes.txt"], [".packing/lock", "shard-000000.tar", "index.bin"]])
def test_files_that_are_only_named_like_ours_are_kept(tmp_path, packed, names):
    out = write_files(tmp_path / "out", dict.fromkeys(names, b"mine"))
    with pytest.raises(UserError, match=r"did not make|other files"):
        pack(packed.parent / "photos", out, 8, overwrite=True)
    assert all((out / name).read_bytes() == b"mine" for name in names)


def test_the_sheet_follows_the_set_unless_someone_drew_on_it(tmp_path):
    photos, out = write_files(tmp_path / "in", class_files(6)), tmp_path / "out"
    sheet = out / "contact-sheet.png"
    pack(photos, out, 8, show=print)
    before = contents(out)
    pack(photos, out, 8, show=print)
    assert contents(out) == before
    pack(photos, out, 8, condition="none", overwrite=True, show=print)
    assert is_contact_sheet(sheet) and sheet.read_bytes() != before[sheet.name]
    with Image.open(sheet) as image:
        (text := PngImagePlugin.PngInfo()).add_text(*image.text.popitem())
        sheet.write_bytes(drawn := encoded(image.rotate(180), pnginfo=text))
    pack(photos, out, 8, overwrite=True, show=print)
    assert sheet.read_bytes() == drawn


def test_a_set_inside_its_source_is_packed_already(tmp_path):
    photos = write_files(tmp_path / "in", class_files(6))
    assert pack(photos, photos / "shards", 8, show=print) == pack(photos, photos / "shards", 8)


@pytest.mark.parametrize(
    ("source", "options", "name"),
    [
        ("photos", {"intensity_range": (0, 4095)}, "--intensity-range"),
        ("photos", {"intensity_range": (0, 1)}, "--intensity-range"),
        ("photos", {"condition": "none", "labels": "t.csv"}, "--labels"),
        ("photos", {"condition": "none", "columns": ("age",)}, "--columns"),
        ("shards", {"bands": (2, 1, 0)}, "--bands"),
        ("shards", {"intensity_range": (0, 255)}, "--intensity-range"),
    ],
)
def test_an_option_that_cannot_act_is_named(tmp_path, packed, source, options, name):
    with pytest.raises(UserError, match=name):
        pack(packed.parent / source, tmp_path / "out", 8, workers=0, **options)


def test_a_finished_set_does_not_ignore_the_shard_size(packed):
    with pytest.raises(UserError, match="--shard-size"):
        pack(packed.parent / "photos", packed, 8, shard_size=10)


def test_the_encoding_is_of_images_or_of_text(tmp_path):
    photos = write_files(tmp_path / "in", {f"p{n}.png": numbered(n) for n in range(4)})
    (table := tmp_path / "t.csv").write_text("file,label\np0.png,猫\np1.png,狗\np2.png,猫\np3.png,猫\n", "gbk")
    commands.pack(str(photos), tmp_path / "out", 8, labels=table, encoding=["gbk", "jpg"])
    manifest = open_source(tmp_path / "out").shards.manifest
    assert (manifest.encoding, manifest.spec.condition.names) == ("jpg", ("狗", "猫"))
    for names, message in ((["jpeg"], "not 'jpeg'"), (["hex"], "not 'hex'"), (["png", "jpg"], "both png and jpg")):
        with pytest.raises(UserError, match=message):
            commands.pack(str(photos), tmp_path / "other", 8, encoding=names)


@pytest.mark.parametrize(("limit", "name"), [(5_000, "images"), (50_000, "shard-000000.tar")])
def test_a_failed_write_names_its_file_and_the_same_call_goes_on(tmp_path, packed, limit, name):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(OSError) as caught, redirect_stderr(io.StringIO()):
            pack(packed.parent / "photos", tmp_path / "out", 8, shard_size=40, workers=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.filename == str(tmp_path / "out/.packing" / name)
    pack(packed.parent / "photos", tmp_path / "out", 8, shard_size=40, workers=0)
    assert contents(tmp_path / "out") == contents(packed)


def test_the_work_of_another_reader_is_not_continued(tmp_path, monkeypatch):
    photos, out = write_files(tmp_path / "in", class_files(6)), tmp_path / "out"
    with monkeypatch.context() as earlier:
        earlier.setattr(packing, "READING_VERSION", 1)
        earlier.setattr(staging, "fit", lambda pixels, *_: 255 - pixels)
        pack(photos, tmp_path / "finished", 8)
        earlier.setattr(packing, "publish", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            pack(photos, out, 8)
    pack(photos, out, 8)
    assert sorted(take(out, 1, batch=6)[0].ravel()) == list(range(6))
    pack(photos, tmp_path / "finished", 8, show=(lines := []).append)
    assert "An earlier release packed these" in lines[0]


def test_two_packs_cannot_share_a_folder(tmp_path, packed):
    with locked(tmp_path / "out" / packing.UNFINISHED / "lock"), pytest.raises(UserError, match="Another"):
        pack(packed.parent / "photos", tmp_path / "out", 8)


def test_a_newer_format_is_refused(tmp_path, packed):
    write_files(
        tmp_path,
        {"manifest.json": json.dumps(json.loads((packed / "manifest.json").read_text()) | {"version": 2}).encode()},
    )
    with pytest.raises(UserError, match=r"version 2.*Upgrade"):
        check_data_present(tmp_path)


def test_the_preflight_check_needs_no_numpy(packed):
    code = "import sys; from distgan.data.shards.manifest import *\n"
    code += "check_data_present(sys.argv[1]); print('numpy' in sys.modules)"
    assert run([sys.executable, "-c", code, packed]).stdout == "False\n"


def test_the_commands(tmp_path):
    write_files(tmp_path / "in", {f"{n}.png": numbered(n) for n in range(5)})
    (tmp_path / "t.csv").write_text("file;kind\n" + "".join(f"{n}.png;{'cat' if n else 'dog'}\n" for n in range(5)))
    (tmp_path / "empty").mkdir()
    assert "does not exist" in refusal("pack", "missing", "out", "--size", 8, cwd=tmp_path)
    assert "has no images" in refusal("pack", "empty", "out", "--size", 8, cwd=tmp_path)
    assert not (tmp_path / "out").exists()
    assert "2 classes (cat, dog)" in distgan("pack", "in", "out", "--size", 8, "--labels", "t.csv", cwd=tmp_path).stdout
    report = distgan("inspect", "out", cwd=tmp_path).stdout
    assert all(line in report for line in ("images     5", "8x8 (5)", "4  cat", "4.0 to 1", "damage     none"))
    assert (np.asarray(Image.open(tmp_path / "contact-sheet.png")) == (3, 0, 7)).all(axis=2).sum() == 64 * 64
    with open(tmp_path / "out/shard-000000.tar", "r+b") as shard:
        shard.seek(600)
        shard.write(b"rot")
    assert "shard-000000.tar was changed" in refusal("inspect", "out", cwd=tmp_path)


def test_packing_and_grouping_load_no_torch_and_leave_webdataset_whole(tmp_path):
    photos = write_files(tmp_path / "in", {"1.png": numbered(1), "1.cls": b"2"})
    code = "import sys; from distgan.data.packing.pack import pack\n"
    code += "print(pack(*sys.argv[1:], 8).class_counts, {'torch', 'webdataset'} & sys.modules.keys())"
    assert run([sys.executable, "-c", code, photos, tmp_path / "out"]).stdout == "(0, 0, 1) set()\n"


def test_the_headers_are_those_of_a_plain_tar_file(packed):
    """Checksums cover them, so other headers would keep a run from resuming on a set that was packed again."""
    rebuilt = b""
    with tarfile.open(packed / "shard-000000.tar") as tar:
        assert tar.getnames()[:2] == ["000000000.png", "000000000.cls"]
        for member in tar:
            plain = tarfile.TarInfo(member.name)
            plain.size = member.size
            rebuilt += plain.tobuf(tarfile.USTAR_FORMAT) + tar.extractfile(member).read() + bytes(-member.size % 512)
    assert (packed / "shard-000000.tar").read_bytes() == rebuilt + bytes(1024)
