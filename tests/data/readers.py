"""A set of named files, and what each command reads from it."""

import io
import re

import torch
from PIL import Image

from distgan.config.data import DataSettings
from distgan.data.images.fitting import decode
from distgan.data.labels.columns import LabelChoice
from distgan.data.loading.dataset import open_dataset
from distgan.data.loading.reader import Reader
from distgan.data.packing.pack import pack
from distgan.data.shards.inspection import inspect
from distgan.data.sources.registry import open_source
from distgan.evaluation.inputs.opening import Input
from distgan.evaluation.inputs.preprocessing import Preprocessing
from distgan.evaluation.options import Options
from tests.data.making import numbered, numbers_of, take, write_files, write_tar, write_zip


def files_of(spec):
    """A name alone is an image, which carries its position among the images. NAME=TEXT is any other file."""
    files, count = {}, 0
    for name, is_text, text in (word.partition("=") for word in spec.split()):
        files[name] = text.encode() if is_text else numbered(count)
        count += not is_text
    return files


def each(template, values="012"):
    return " ".join(template.replace("@", value) for value in values)


def labelled(numbers, classes, condition):
    assert len(set(numbers)) == len(numbers)
    return {
        number: condition.names[at] if condition.names else None for number, at in zip(numbers, classes, strict=True)
    }


def listing(source):
    items = list(source.items())
    return labelled(numbers_of([decode(item) for item in items]), [item.condition for item in items], source.condition)


def by_pack(path, **options):
    out = path.with_name(f"{path.name}-packed")
    pack(path, out, 8, workers=0, overwrite=True, **options)
    return listing(open_source(out))


def by_eval(path, real=True, **options):
    opened = Input(str(path), Options(**options), torch.device("cpu"), real)
    images = opened.read(Preprocessing(), None)
    pictures = list(images.pictures(range(len(images))).values())
    return labelled(numbers_of(pictures), images.conditions.tolist(), images.provenance.condition)


def by_train(path, condition=None, columns=()):
    settings = {"condition": condition, "label": ",".join(columns) or None}
    dataset = open_dataset(DataSettings(path=str(path), **settings))
    numbers, classes = take(path, 1, batch=len(dataset), **settings)
    return labelled(numbers.ravel().tolist(), classes.ravel().tolist(), dataset.spec.condition)


def by_inspect(path, condition=None, columns=(), encoding=None):
    found = inspect(str(path), LabelChoice(condition, columns, encoding=encoding))
    reader, manifest = Reader(found.shards), found.shards.manifest
    assert re.search(rf"images +{manifest.count}\n", found.summary())
    rows = range(manifest.count)
    pixels = [Image.open(io.BytesIO(reader.image(row))) for row in rows]
    return labelled(numbers_of(pixels), reader.records(rows)["condition"].tolist(), manifest.spec.condition)


def readings(tmp_path, files, options):
    """Each command that has these options, with each container that it takes."""
    tar = write_tar(tmp_path / "set.tar", files)
    yield from ((by_pack, path) for path in (tar, write_files(tmp_path / "set", files)))
    yield from ((by_eval, path) for path in (tar, tmp_path / "set", write_zip(tmp_path / "set.zip", files)))
    if "split" not in options:
        yield from ((read, tar) for read in (by_train, by_inspect))


def expected(text):
    """A class for each image in turn; `.` for one with no label, and `-` for one that is not read."""
    return {number: None if word == "." else word for number, word in enumerate(text.split()) if word != "-"}
