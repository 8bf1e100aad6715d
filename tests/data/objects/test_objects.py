import io
import itertools
import os
import random

import datasets
import numpy as np
import pytest
import torch
import webdataset
from datasets.distributed import split_dataset_by_node
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from distgan.config.data import DataSettings
from distgan.core.errors import UserError
from distgan.data.packing.objects import as_shards
from distgan.data.shards.manifest import local_manifest
from tests.data.making import class_files, contents, encoded, numbered, write_files, write_tar, write_zip

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
LABELS = [0, 1, 3] * 4
NAMES = ["zebra", "ant", "absent", "cat", "absent too"]
CHW = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)


def shards(data, folder, **settings):
    return as_shards(data, DataSettings(workers=0, **settings), folder / "packed")


def read_back(path):
    """With webdataset and Pillow, as sorted pairs of pixels and label."""
    urls = [f"{path}/{shard.name}" for shard in local_manifest(path).shards]
    samples = webdataset.WebDataset(urls, shardshuffle=False, nodesplitter=None).decode("rgb8")
    return sorted((row["png"].tobytes(), row["npy"].tolist() if "npy" in row else row.get("cls")) for row in samples)


def expected(labels=LABELS):
    return sorted(zip(map(np.ndarray.tobytes, IMAGES), labels, strict=True))


class Stream(IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(self.start())


class Transformed(torch.utils.data.Dataset):
    classes = NAMES

    def __init__(self, transform=Image.fromarray, images=IMAGES):
        self.transform, self.images = transform, images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), LABELS[index]


def table():
    features = datasets.Features({"img": datasets.Image(), "animal": datasets.ClassLabel(names=NAMES)})
    return datasets.Dataset.from_dict({"img": list(map(Image.fromarray, IMAGES)), "animal": LABELS}, features)


def pipeline(folder, **options):
    for part in range(2):
        rows = range(part, len(IMAGES), 2)
        members = [{f"{n}.png": encoded(IMAGES[n]), f"{n}.cls": b"%d" % LABELS[n]} for n in rows]
        write_tar(folder / f"{part}.tar", {name: data for files in members for name, data in files.items()})
    return webdataset.WebDataset(f"{folder}/{{0..1}}.tar", **{"shardshuffle": False, **options})


def as_tensors(batch):
    return {**batch, "pixel_values": [torch.tensor(np.array(image)).permute(2, 0, 1) / 255 for image in batch["img"]]}


NUMBERED = {
    "arrays": lambda _: (IMAGES, np.array(LABELS)),
    "tensors": lambda _: (torch.from_numpy(IMAGES), torch.tensor(LABELS)),
    "list": lambda _: list(zip(IMAGES, LABELS, strict=True)),
    "channels first": lambda _: TensorDataset(CHW, torch.tensor(LABELS)),
    "from 0 to 1": lambda _: TensorDataset(CHW / 255, torch.tensor(LABELS)),
    "from -1 to 1": lambda _: TensorDataset(CHW / 127.5 - 1, torch.tensor(LABELS)),
    "shuffled stream": lambda _: Stream(lambda: random.Random().sample(list(zip(CHW, LABELS, strict=True)), 12)),
    "table of arrays": lambda _: datasets.Dataset.from_dict({"image": IMAGES, "label": LABELS}).with_format("torch"),
    "own splitter": lambda folder: pipeline(folder, nodesplitter=lambda urls: itertools.islice(urls, 0, None, 2)),
    "bare pipeline": lambda folder: webdataset.DataPipeline(
        pipeline(folder).pipeline[0], webdataset.split_by_node, webdataset.tarfile_to_samples()
    ),
    "raw members": pipeline,
    "raw pairs": lambda folder: pipeline(folder).to_tuple("png", "cls"),
    "decoded": lambda folder: pipeline(folder, shardshuffle=2).shuffle(5).decode("pil"),
    "mapped": lambda folder: pipeline(folder).decode("torchrgb").to_tuple("png", "cls").map_tuple(lambda x: 2 * x - 1),
    "resampled": lambda folder: pipeline(folder, resampled=True).with_epoch(5),
    "repeated": lambda folder: pipeline(folder, nodesplitter=webdataset.split_by_node).repeat(),
}
NAMED = {
    "classes": lambda _: Subset(Transformed(), range(12)),
    "table": lambda _: table(),
    "torch format": lambda _: table().select(range(11, -1, -1)).with_format("torch"),
    "transform": lambda _: table().with_transform(as_tensors),
    "streamed table": lambda _: table().to_iterable_dataset().with_format("torch"),
    "splits": lambda _: datasets.DatasetDict(test=table().select([0]), train=table()),
}


@pytest.mark.parametrize("kind", [*NUMBERED, *NAMED])
def test_an_object_is_packed_whole_and_once(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    make = {**NUMBERED, **NAMED}[kind]
    path = shards(make(tmp_path), tmp_path)
    assert read_back(path) == expected()
    assert list(local_manifest(path).spec.condition.names) == (NAMES if kind in NAMED else list("0123"))
    written = os.stat(f"{path}/manifest.json").st_mtime_ns
    assert shards(make(tmp_path), tmp_path) == path
    assert (os.stat(f"{path}/manifest.json").st_mtime_ns, os.environ["WORLD_SIZE"]) == (written, "2")


@pytest.mark.parametrize(
    ("labels", "settings", "kind", "stored"),
    [
        (None, {}, "none", [None] * 12),
        (LABELS, {"condition": "none"}, "none", [None] * 12),
        (LABELS, {"condition": "vector"}, "vector", [[label] for label in LABELS]),
        (np.arange(24).reshape(12, 2) / 4, {}, "vector", (np.arange(24).reshape(12, 2) / 4).tolist()),
        ([[-1.0, 2.0]] * 12, {}, "vector", [[-1, 2]] * 12),
        (np.eye(4)[LABELS], {}, "multilabel", np.eye(4)[LABELS].tolist()),
        (np.eye(4)[LABELS], {"condition": "class"}, "class", LABELS),
        (["b", "a"] * 6, {}, "class", [1, 0] * 6),
        ([{"age": n / 2, "label": 0} for n in range(12)], {"label": "age"}, "vector", [[n / 2] for n in range(12)]),
    ],
)
def test_labels_of_each_kind(labels, settings, kind, stored, tmp_path):
    path = shards((IMAGES, labels), tmp_path, **settings)
    assert (local_manifest(path).spec.condition.kind, read_back(path)) == (kind, expected(stored))


def test_lists_of_class_labels_are_several_labels(tmp_path):
    tags = datasets.List(datasets.ClassLabel(names=["x", "y", "z"]))
    data = table().remove_columns("animal").add_column("tags", [[0, 2], [1]] * 6, feature=tags)
    path = shards(data, tmp_path)
    assert read_back(path) == expected([[1, 0, 1], [0, 1, 0]] * 6)
    assert local_manifest(path).spec.condition.names == ("x", "y", "z")


def test_other_data_or_options_get_other_shards(tmp_path):
    first = shards((IMAGES, LABELS), tmp_path)
    changed = IMAGES.copy()
    changed[-1, -1, -1] ^= 1
    others = [shards((changed, LABELS), tmp_path), shards((IMAGES, LABELS[::-1]), tmp_path)]
    grey = shards((IMAGES, LABELS), tmp_path, size=16, channels=1)
    assert len({first, grey, *others}) == 4
    assert (local_manifest(grey).spec.size, local_manifest(grey).spec.channels) == (16, 1)
    assert read_back(first) == expected()


def test_the_range_of_floats_is_that_of_the_whole_set(tmp_path, capsys):
    images = torch.stack([torch.full((1, 8, 8), value) for value in (0.6, 1.0, -1.0)])
    assert [pixels[0] for pixels, _ in read_back(shards(images, tmp_path))] == [0, 204, 255]
    assert "from -1 (black) to 1" in capsys.readouterr().err


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), np.random.rand, random.SystemRandom().random])
def test_a_random_set_finds_its_copy_again(draw, tmp_path, capsys):
    def noisy(image):
        return image ^ np.uint8(256 * draw())

    state = torch.get_rng_state()
    path = shards(Transformed(noisy), tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    before = contents(tmp_path / path)
    draw()
    assert (shards(Transformed(noisy), tmp_path), contents(tmp_path / path)) == (path, before)
    assert capsys.readouterr().err.count("training sees only that copy") == 1
    assert shards(Transformed(), tmp_path) != path


def test_seeded_randomness_does_not_hide_other_images(tmp_path):
    def flip(image):
        return image[:, ::-1] if random.random() < 0.5 else image

    assert shards(Transformed(flip), tmp_path) != shards(Transformed(flip, ~IMAGES), tmp_path)


def test_transparency_is_laid_over_white(tmp_path):
    image = Image.open(io.BytesIO(encoded(Image.new("RGBA", (8, 8), (0, 0, 0, 128)))))
    assert read_back(shards([image], tmp_path)) == [(bytes([127]) * 192, None)]


def cut_pipeline(folder):
    data = pipeline(folder)
    os.truncate(folder / "1.tar", 2048)
    return data


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: CHW.float(), "floats from 0 to 255"),
        (lambda _: CHW * torch.nan, "floats from nan"),
        (lambda _: CHW.long() - 1, "outside 0 to 255"),
        (lambda _: split_dataset_by_node(table().to_iterable_dataset(), 0, 2), "one rank's share"),
        (lambda _: (IMAGES, LABELS[1:]), "12 images and 11 labels"),
        (lambda _: (IMAGES, [-1] * 12), "a class number from 0"),
        (lambda _: (IMAGES, IMAGES), "data.condition=none"),
        (lambda _: [IMAGES[0], np.zeros((9, 9, 3), "u1")], r"data\[1\] is 9x9.*data.size"),
        (lambda _: [numbered(1), b"text"], r"(?s)data\[1\] cannot be read.*data.skip_damaged=true"),
        (lambda _: ["a.png"], "the type str"),
        (lambda _: [], "is empty"),
        (lambda _: 7, "type int"),
        (lambda _: iter(IMAGES), "only once"),
        (lambda _: Stream(itertools.repeat(iter(IMAGES)).__next__), "read again"),
        (lambda _: Stream(lambda: itertools.cycle(IMAGES)), "endless"),
        (lambda _: Transformed(lambda image: 1 / 0), r"data\[0\] raised ZeroDivisionError"),
        (lambda _: DataLoader(IMAGES), r"\.dataset"),
        (lambda _: datasets.DatasetDict(a=table(), b=table()), "splits a, b"),
        (lambda folder: pipeline(folder).decode("rgb8").to_tuple("png", "cls").batched(4), "batched"),
        (lambda folder: pipeline(folder).to_tuple("png", "cls").batched(4), "batched"),
        (lambda folder: pipeline(folder).batched(4), "batched"),
        (cut_pipeline, "cut"),
    ],
)
def test_what_cannot_be_packed_is_refused_by_name(make, message, tmp_path):
    with pytest.raises(UserError, match=message) as refusal:
        shards(make(tmp_path), tmp_path)
    assert " --" not in str(refusal.value) and "WORLD_SIZE" not in os.environ


def test_shards_come_back_as_they_are(packed, tmp_path):
    pipeline(tmp_path)
    for path in (packed, tmp_path, f"{tmp_path}/{{0..1}}.tar", f"{tmp_path}/*", "s3://bucket/shards"):
        assert shards(path, tmp_path) == str(path)
    assert not (tmp_path / "packed").exists()


def test_folders_and_archives_are_packed_once(tmp_path):
    photos = write_files(tmp_path / "photos", class_files(6))
    path = shards(photos, tmp_path)
    assert shards(str(photos), tmp_path) == path
    assert read_back(shards(write_zip(tmp_path / "a.zip", class_files(6)), tmp_path)) == read_back(path)
    write_files(photos, {"c0/0.png": numbered(99)})
    assert shards(photos, tmp_path) != path
    with pytest.raises(UserError, match="run folder lies in"):
        shards(photos, photos)
