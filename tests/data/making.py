"""Small sets whose images say which sample they are."""

import io
import tarfile
import zipfile

import numpy as np
import torch
from PIL import Image

from distgan.config.data import DataSettings
from distgan.data.loading.dataset import open_dataset
from distgan.data.loading.stream import Stream
from distgan.runtime.ranks import Runtime


def encoded(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def numbered(number, width=8, height=8):
    return encoded(Image.new("RGB", (width, height), (number % 256, number // 256, 7)))


def numbers_of(images):
    images = np.asarray(images).astype(int)
    return (images[..., 0, 0, 0] + 256 * images[..., 0, 0, 1]).ravel().tolist()


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def class_files(count, classes=3):
    """Image n is of class n % classes."""
    return {f"c{number % classes}/{number}.png": numbered(number) for number in range(count)}


def write_tar(path, files, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def take(path, items, batch=4, rank=0, ranks=1, start=0, seed=0, per_item=1, **settings):
    """The numbers and the conditions of one rank's first items, as [item, batch, sample]."""
    settings = DataSettings(**{"path": str(path), "workers": 0, "resident": False, **settings})
    runtime = Runtime(torch.device("cpu"), rank, ranks)
    options = {"seed": seed, "batch_size": batch, "batches_per_item": per_item, "start": start}
    with Stream(open_dataset(settings), settings, runtime, **options) as stream:
        images, conditions = zip(*(next(stream) for _ in range(items)), strict=True)
    return np.reshape(numbers_of(torch.stack(images)), (items, per_item, -1)), torch.stack(conditions).numpy()
