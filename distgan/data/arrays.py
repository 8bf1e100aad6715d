"""Images in a NumPy `.npz` or `.npy` file, read a few at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from distgan.data.conditions import Labels, interpret, is_class_column, pick_columns
from distgan.data.decoding import MAX_PIXELS
from distgan.data.items import Held, Item, Source, digest, some, stamp
from distgan.data.tables import read_labels
from distgan.data.trees import SourceOptions
from distgan.errors import UserError

_LABEL_NAMES = ("arr_1", "y", "target", "targets")
_IMAGE_NAMES = ("arr_0", "images", "x", "imgs", "data")
_CLASS_NAMES = ("class_names", "classes")
Header = tuple[tuple[int, ...], bool, np.dtype]


def array_names(path: Path) -> set[str]:
    """What an .npz holds; nothing for any other path."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")}
    except (OSError, zipfile.BadZipFile):
        return set()


class ArraySource(Source):
    def __init__(self, path: Path, options: SourceOptions) -> None:
        self.path = path
        self.members = ["arr_0"]
        if path.suffix.lower() == ".npz":
            with self._errors(), zipfile.ZipFile(path) as archive:
                self.members = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        headers = {name: self._header(name) for name in self.members}
        self.images = self._image_member(headers, options.split)
        shape, _, dtype = headers[self.images]
        self.count = shape[0]
        if not math.prod(shape) or dtype.kind not in "biuf" or math.prod(shape[1:]) > 4 * MAX_PIXELS:
            raise UserError(f"{self.images} in {path} has shape {shape} and type {dtype}, and so holds no images.")
        self.channels_first = len(shape) == 4 and shape[1] < min(shape[2:]) and shape[3] not in (1, 3)
        self.labels = self._labels(headers, options)
        self.condition = self.labels.condition

    def items(self) -> Iterator[Item]:
        with self._open(self.images) as file:
            shape, by_columns, dtype = _read_header(file)
            whole = self._array(self.images) if by_columns else None
            for index in range(shape[0]):
                if whole is None:
                    image = np.frombuffer(file.read(math.prod(shape[1:]) * dtype.itemsize), dtype).reshape(shape[1:])
                else:
                    image = whole[index]
                image = np.ascontiguousarray(np.moveaxis(image, 0, 2) if self.channels_first else image)
                yield Item(f"{self.images}[{index}]", self.labels[index], Held(image))

    def fingerprint(self) -> str:
        return digest([self.path.resolve(), stamp(self.path), self.images, self.condition, self.labels.values])

    def _image_member(self, headers: dict[str, Header], split: str | None) -> str:
        stacks = [name for name, (shape, _, _) in headers.items() if len(shape) in (3, 4) and (split or "") in name]
        stacks = [name for name in stacks if name.lower() in _IMAGE_NAMES] or stacks
        if not stacks:
            raise UserError(
                f"{self.path} has no array of images{f' named like {split!r}' if split else ''}, of shape (N, H, W) or "
                f"(N, H, W, C). It has: {some([f'{name} {header[0]}' for name, header in headers.items()], 10)}."
            )
        if len(stacks) > 1:
            raise UserError(f"{self.path} has several arrays of images: {some(stacks)}. Choose one with --split NAME.")
        return stacks[0]

    def _labels(self, headers: dict[str, Header], options: SourceOptions) -> Labels:
        count, choice, where = headers[self.images][0][0], options.choice, str(self.path)
        rows = [str(index) for index in range(count)]
        if options.labels:
            return read_labels(options.labels.read_bytes(), str(options.labels), rows, choice)[1]
        fitting = [name for name, (shape, _, _) in headers.items() if len(shape) in (1, 2) and shape[0] == count]
        fitting = [name for name in fitting if (options.split or "") in name] or fitting
        usual = [
            name
            for name in headers
            if _is_label_array(name) and name not in _CLASS_NAMES and (options.split or "") in name
        ]
        if choice.kind == "none":
            return Labels.none(count)
        if len(usual) == 1 and not choice.columns:
            if usual[0] not in fitting:
                raise UserError(f"{where} has {count} images, but {usual[0]} has shape {headers[usual[0]][0]}.")
            columns = {"label": self._array(usual[0])}
        else:
            # Statistics beside the images, as in guided-diffusion's batches, are no labels.
            names = pick_columns(fitting, choice, where) if options.strict or choice.columns else []
            columns = {name: self._array(name) for name in names}
        labels = interpret(
            {name: _plain(values) for name, values in columns.items()}, rows, choice, where, numbered=True
        )
        titles = next(
            (self._array(name) for name in _CLASS_NAMES if name in headers and headers[name][2].kind == "U"), None
        )
        numbered = labels.condition.names == tuple(map(str, range(len(labels.condition.names))))
        if (
            titles is not None
            and labels.condition.kind == "class"
            and numbered
            and len(titles) >= len(labels.condition.names)
        ):
            return replace(labels, condition=labels.condition.model_copy(update={"names": tuple(titles.tolist())}))
        return labels

    def _header(self, name: str) -> Header:
        with self._open(name) as file:
            return _read_header(file)

    def _array(self, name: str) -> np.ndarray:
        with self._open(name) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    @contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        with self._errors():
            if self.path.suffix.lower() == ".npy":
                with open(self.path, "rb") as file:
                    yield file
            else:
                with zipfile.ZipFile(self.path) as archive, archive.open(f"{name}.npy") as member:
                    yield member

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            raise UserError(f"{self.path} is cut, damaged or holds pickles ({error}). Save it with np.savez.") from None


def _read_header(file: IO[bytes]) -> Header:
    formats = np.lib.format
    return (formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0)(
        file
    )


def _is_label_array(name: str) -> bool:
    return any(part in _LABEL_NAMES or is_class_column(part) for part in (name.lower(), *name.lower().split("_"))) and (
        not name.lower().endswith("names")
    )


def _plain(values: np.ndarray) -> Any:
    return values if values.dtype.kind in "biuf" else values.astype(str).tolist()
