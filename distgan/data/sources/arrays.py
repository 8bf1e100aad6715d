"""Images in a NumPy `.npz` or `.npy` file, read a few at a time."""

import itertools
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from distgan.core.errors import UserError
from distgan.data.images.decoding import MAX_PIXELS
from distgan.data.labels.cells import text_of
from distgan.data.labels.columns import LabelChoice, Labels, pick_columns
from distgan.data.labels.tables import read_labels
from distgan.data.labels.values import interpret
from distgan.data.layouts.splits import rows_of_split, split_column, split_of, splits_named
from distgan.data.sources.items import InMemory, Item, Source, digest, some, stamp
from distgan.data.sources.trees import SourceOptions
from distgan.data.text import decode_text

_WORD = "(?:^|(?<=[_ -]))(?i:{0})(?![a-z])|(?<=[a-z])(?=[A-Z])(?i:{0})$|^(?i:{1})(?=tr|te|val)"
_IMAGE_WORD = re.compile(_WORD.format("images?|imgs?|data|x", "x"))
_LABEL_WORD = re.compile(_WORD.format("labels?|targets?|class(?:es)?|cls|category|synset|y", "y"))
_CLASS_NAMES = ("class_names", "classes")
Header = tuple[tuple[int, ...], bool, np.dtype]


def open_arrays(path: str, options: SourceOptions) -> Source | None:
    is_ours = path.lower().endswith((".npz", ".npy")) and Path(path).is_file()
    return ArraySource(Path(path), options) if is_ours else None


def array_names(path: Path) -> set[str]:
    """What an .npz holds; nothing for any other path."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")}
    except (OSError, zipfile.BadZipFile):
        return set()


class ArraySource(Source):
    def __init__(self, path: Path, options: SourceOptions) -> None:
        self.file, self.options, self.where = _ArrayFile(path), options, str(path)
        self.stacks = [name for name, (shape, _, _) in self.file.headers.items() if len(shape) in (3, 4)]
        self.images = self._image_member()
        shape, _, dtype = self.file.headers[self.images]
        if not math.prod(shape) or dtype.kind not in "biuf" or math.prod(shape[1:]) > 4 * MAX_PIXELS:
            raise UserError(f"{self.images} in {path} has shape {shape} and type {dtype}, and so holds no images.")
        self.channels_first = len(shape) == 4 and shape[1] < min(shape[2:]) and shape[3] not in (1, 3)
        self.length = shape[0]
        self.rows: Sequence[int] = range(self.length)
        if others := [name for name in self.stacks if name != self.images]:
            self.left_out = (f"the other arrays of images: {some(others)}",)
        self.split = self.images if others or splits_named(self.images) else None
        self.labels = self._labels()
        self.condition, self.count = self.labels.condition, len(self.rows)

    def items(self) -> Iterator[Item]:
        numbers = {row: number for number, row in enumerate(self.rows)}
        with self.file.open(self.images) as file:
            shape, by_columns, dtype = _read_header(file)
            whole = self.file.array(self.images) if by_columns else None
            for index in range(shape[0]):
                if whole is None:
                    image = np.frombuffer(file.read(math.prod(shape[1:]) * dtype.itemsize), dtype).reshape(shape[1:])
                else:
                    image = whole[index]
                if index in numbers:
                    image = np.ascontiguousarray(np.moveaxis(image, 0, 2) if self.channels_first else image)
                    yield Item(f"{self.images}[{index}]", self.labels[numbers[index]], InMemory(image))

    def fingerprint(self) -> str:
        path, subset = self.file.path, [np.array(self.rows)] if len(self.rows) < self.length else []
        return digest([path.resolve(), stamp(path), self.images, self.condition, self.labels.values, *subset])

    def _image_member(self) -> str:
        stacks, split = self.stacks, self.options.split
        if not stacks:
            shapes = [f"{name} {header[0]}" for name, header in self.file.headers.items()]
            raise UserError(
                f"{self.where} has no array of images, of shape (N, H, W) or (N, H, W, C). It has: {some(shapes, 10)}."
            )
        if split in stacks:
            return split
        if split:
            stacks = [name for name in stacks if _is_of(name, split)] or stacks
        # `x` beside `masks` is the one meant. Beside `x_test` it is a split.
        usual = [name for name in stacks if _IMAGE_WORD.search(name) or name == "arr_0"]
        if len(stacks) > 1 and (len(usual) != 1 or len({_splits(name) for name in stacks}) > 1):
            raise UserError(f"{self.where} has several arrays of images: {some(stacks)}. Choose one with --split NAME.")
        return (usual or stacks)[0]

    def _labels(self) -> Labels:
        options, names = self.options, [str(index) for index in range(self.length)]
        wanted = None if options.split is None or _is_of(self.images, options.split) else options.split
        if options.labels and options.labels.suffix.lower() not in (".npy", ".npz"):
            table, where = options.labels.read_bytes(), str(options.labels)
            self.rows, labels = read_labels(
                table, where, names, options.choice, options.skip_unmatched, split=wanted, numbered=True
            )
            self.split, self.left_out = labels.split or self.split, (*self.left_out, *labels.left_out)
            return labels
        file = _ArrayFile(options.labels) if options.labels else self.file
        if (
            options.strict
            and options.choice.encoding
            and all(header[2].kind != "S" for header in file.headers.values())
        ):
            raise UserError(f"{file.path} has no text in bytes. Leave `--encoding {options.choice.encoding}` out.")
        if options.skip_unmatched:
            raise UserError("--skip-unmatched is for a label table, and arrays match by position. Leave it out.")
        arrays = self._arrays_beside(file)
        fitting = [name for name in arrays if file.headers[name][0][:1] == (self.length,)]
        self._keep_split(file, fitting, wanted)
        if options.choice.kind == "none":
            return Labels.none(len(self.rows))
        columns = self._label_arrays(file, arrays, fitting)
        values = {title: file.values(name, options.choice, self.rows) for title, name in columns.items()}
        numbered = all(isinstance(cells, np.ndarray) for cells in values.values())
        labels = interpret(values, [names[row] for row in self.rows], options.choice, str(file.path), numbered)
        return self._titled(labels, file) if numbered and len(columns) == 1 else labels

    def _arrays_beside(self, file: "_ArrayFile") -> list[str]:
        """Those that may be about these images: `y_test` is not about `x_train`, whatever its length."""
        own = _qualifier(self.images, _IMAGE_WORD)
        foreign = {_qualifier(name, _IMAGE_WORD) for name in self.stacks} - {own, ""}
        return [
            name
            for name, (shape, _, _) in file.headers.items()
            if len(shape) in (1, 2)
            and (name not in _CLASS_NAMES or name in self.options.choice.columns)
            and _qualifier(name, _LABEL_WORD) not in foreign
            and (not _splits(name) or not self.split or _splits(name) == _splits(self.images))
        ]

    def _keep_split(self, file: "_ArrayFile", fitting: list[str], wanted: str | None) -> None:
        """An array such as `split` may say which split each image is of."""
        choice = self.options.choice
        if column := split_column(
            fitting, lambda name: list(map(text_of, file.values(name, choice, self.rows))), choice.columns
        ):
            self.rows, self.split, left_out = rows_of_split(column[1], wanted, str(file.path))
            self.left_out = (*self.left_out, *left_out)
            fitting.remove(column[0])
        elif wanted:
            raise UserError(
                f"{self.where} has no array of images named like {wanted!r}. It has: {some(self.stacks, 10)}."
            )

    def _label_arrays(self, file: "_ArrayFile", arrays: list[str], fitting: list[str]) -> dict[str, str]:
        """From each column's title to its array."""
        choice, where, own = self.options.choice, str(file.path), _qualifier(self.images, _IMAGE_WORD)
        labels = [name for name in arrays if _LABEL_WORD.search(name) and not name.lower().endswith("names")]
        usual = [name for name in labels if _qualifier(name, _LABEL_WORD) == own] or labels
        if file is not self.file:
            usual = usual or list(file.headers)
        elif (position := re.fullmatch(r"arr_(\d+)", self.images)) and f"arr_{int(position[1]) - 1}" not in self.stacks:
            usual += [name for name in arrays if name == f"arr_{int(position[1]) + 1}"]
        if len(usual) == 1 and not choice.columns:
            if usual[0] not in fitting:
                array = usual[0] if file is self.file else where
                raise UserError(
                    f"{self.where} has {self.length} images, but {array} has shape {file.headers[usual[0]][0]}. "
                    "Give one label, or one row of values, for each image."
                )
            return {"label": usual[0]}
        # Statistics beside the images, as in guided-diffusion's batches, are no labels.
        wanted = self.options.strict or choice.columns or choice.kind or self.options.labels
        return {name: name for name in pick_columns(fitting, choice, where)} if wanted else {}

    def _titled(self, labels: Labels, file: "_ArrayFile") -> Labels:
        """With the names that an array such as `class_names` gives the indices."""
        for holder, name in itertools.product((file, self.file), _CLASS_NAMES):
            shape, _, dtype = holder.headers.get(name, ((), False, np.dtype(bool)))
            if len(shape) == 1 and dtype.kind in "US":
                names = holder.values(name, self.options.choice, range(shape[0]))
                if (titled := labels.titled(names, str(holder.path))) is not labels:
                    return titled
        return labels


class _ArrayFile:
    """An .npy counts as an .npz with the one array `arr_0`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        members = ["arr_0"]
        if path.suffix.lower() == ".npz":
            with self._errors(), zipfile.ZipFile(path) as archive:
                members = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        self.headers = {name: self._header(name) for name in members}

    def values(self, name: str, choice: LabelChoice, rows: Sequence[int]) -> Any:
        """These rows of an array: numbers as an array, and text as a list."""
        array = self.array(name)
        array = array[np.array(rows)] if len(rows) < len(array) else array
        if array.dtype.kind == "S":
            where = f"{name} in {self.path}"
            array = np.vectorize(lambda cell: decode_text(cell, where, choice.encoding), [str])(array)
        if array.dtype.kind not in "biufU":
            raise UserError(f"{name} in {self.path} has the type {array.dtype}. Save labels as numbers or as text.")
        if array.dtype.kind == "U":
            return (array[:, 0] if array.shape[1:] == (1,) else array).tolist()
        return array

    def _header(self, name: str) -> Header:
        with self.open(name) as file:
            return _read_header(file)

    def array(self, name: str) -> np.ndarray:
        with self.open(name) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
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


def _qualifier(name: str, word: re.Pattern[str]) -> str:
    """What `x_train` and `y_train` have in common, or `trainImages` and `train_labels`."""
    return re.sub(r"[\W_]", "", word.sub("", name, count=1)).lower()


def _splits(name: str) -> frozenset[str]:
    return frozenset(splits_named(name) or splits_named(name[1:] if name[0] in "xyXY" else name[:-1]))


def _is_of(name: str, split: str) -> bool:
    """Whether `--split` means this array."""
    return split in (name, *re.split(r"[\W_]", name)) or _splits(name) == {split_of(split)}
