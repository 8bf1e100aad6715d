"""The encodings of names, links and repeated names in archives."""

import io
import os
import tarfile

import pytest

from distgan.core.errors import UserError
from distgan.data.images.fitting import decode
from distgan.data.sources.registry import open_source
from tests.data.making import numbered, numbers_of, take, write_files, write_tar, write_zip
from tests.data.readers import by_eval, by_inspect, by_pack, by_train, expected, files_of


def write_unflagged_zip(path, names):
    """As Windows writes it: the names' bytes, with no word on their encoding."""
    stand_ins = [str(number) * len(name) for number, name in enumerate(names)]
    data = write_zip(path, {name: numbered(number) for number, name in enumerate(stand_ins)}).read_bytes()
    for stand_in, name in zip(stand_ins, names, strict=True):
        data = data.replace(stand_in.encode(), name)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(("classes", "encoding"), [("猫 鸟", "gbk"), ("表 犬", "shift_jis"), ("thé café", "cp850")])
def test_class_names_in_a_code_page(tmp_path, classes, encoding):
    names = [f"{name}/1.png".encode(encoding) for name in classes.split()]
    files = {os.fsdecode(name): numbered(number) for number, name in enumerate(names)}
    tar = write_tar(tmp_path / "set.tar", files)
    for path in (tar, write_files(tmp_path / "set", files), write_unflagged_zip(tmp_path / "set.zip", names)):
        for read in (by_pack, by_eval, by_inspect) if path == tar else (by_pack, by_eval):
            with pytest.raises(UserError, match=r"not UTF-8: .*\\x.*--encoding"):
                read(path)
            option = "text_encoding" if read is by_pack else "encoding"
            assert read(path, **{option: encoding}) == expected(classes)


def test_names_without_meaning_may_be_in_any_encoding(tmp_path):
    files = {f"{top}/{os.fsdecode('é'.encode('cp1252'))}.png": numbered(n) for n, top in enumerate("猫狗")}
    assert by_pack(write_files(tmp_path / "set", files)) == by_train(write_tar(tmp_path / "a.tar", files))
    assert by_eval(tmp_path / "set") == expected("猫 狗")
    assert by_pack(write_unflagged_zip(tmp_path / "a.zip", ["猫/1.png".encode(), "狗/1.png".encode()])) == expected(
        "猫 狗"
    )


def write_linked_tar(path, mode, count):
    with tarfile.open(path, mode) as tar:
        for number in range(count):
            info = tarfile.TarInfo(f"a/{number}.png")
            info.size = len(data := numbered(number) + os.urandom(20_000))
            tar.addfile(info, io.BytesIO(data))
        for number in range(count):
            for name, kind, target in (("b", tarfile.LNKTYPE, "a"), ("c", tarfile.SYMTYPE, "../b")):
                link = tarfile.TarInfo(f"{name}/{number}.png")
                link.type, link.linkname = kind, f"{target}/{number}.png"
                tar.addfile(link)
    return path


def test_links_are_samples_for_every_command(tmp_path):
    path = write_linked_tar(tmp_path / "set.tar", "w", 2)
    numbers, classes = take(path, 1, batch=6)
    pairs = [(number, label) for number in range(2) for label in range(3)]
    assert sorted(zip(numbers.ravel(), classes.ravel(), strict=True)) == pairs
    assert sorted((numbers_of(decode(item))[0], item.condition) for item in open_source(path).items()) == pairs


@pytest.mark.parametrize("kind", ["links", "inner tars"])
def test_a_compressed_archive_is_only_read_forwards(tmp_path, monkeypatch, kind):
    if kind == "links":
        path = write_linked_tar(tmp_path / "set.tar.gz", "w:gz", 20)
    else:
        inner = {f"c{n}.tar": {"1.png": numbered(n) + os.urandom(512 * n)} for n in range(60)}
        tars = {name: write_tar(tmp_path / name, files).read_bytes() for name, files in inner.items()}
        path = write_tar(tmp_path / "set.tar.gz", tars, "w:gz")
    monkeypatch.setattr("gzip._GzipReader._rewind", lambda _: pytest.fail("unpacked again from the start"))
    assert len([decode(item) for item in open_source(path).items()]) == 60


def test_a_repeated_name_is_not_dropped(tmp_path):
    path = write_tar(write_tar(tmp_path / "a.tar", files_of("0.png 1.png")), files_of("0.png"), "a")
    for read in (by_pack, by_train):
        with pytest.raises(UserError, match=r"several files named '0\.png'"):
            read(path)
