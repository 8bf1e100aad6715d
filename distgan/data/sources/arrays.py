"""Images in a NumPy `.npz` or `.npy` file, read a few at a time."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from distgan.core.errors import UserError
from distgan.data.images.decoding import MAX_PIXELS
from distgan.data.labels.cells import text_of
from distgan.data.labels.columns import Labels, pick_columns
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
    left_out: list[str]

    def __init__(self, path: Path, options: SourceOptions) -> None:
        self.path, self.options, self.choice, self.arrays = path, options, options.choice, _arrays_in(path)
        self.stacks = [name for name, array in self.arrays.items() if len(array.shape) in (3, 4)]
        self.name = self._choose_stack()
        shape, dtype = self.arrays[self.name].shape, self.arrays[self.name].dtype
        if not math.prod(shape) or dtype.kind not in "biuf" or math.prod(shape[1:]) > 4 * MAX_PIXELS:
            raise UserError(f"{self.name} in {path} has shape {shape} and type {dtype}, and so holds no images.")
        self.channels_first = len(shape) == 4 and shape[1] < min(shape[2:]) and shape[3] not in (1, 3)
        self.length = shape[0]
        self.rows: Sequence[int] = range(self.length)
        others = [name for name in self.stacks if name != self.name]
        self.left_out = [f"the other arrays of images: {some(others)}"] if others else []
        self.split = self.name if others or splits_named(self.name) else None
        self.labels = self._labels(options.labels or path)
        self.condition, self.count = self.labels.condition, len(self.rows)

    def items(self) -> Iterator[Item]:
        numbers = {row: number for number, row in enumerate(self.rows)}
        for row, image in enumerate(self.arrays[self.name].rows()):
            if row in numbers:
                image = np.ascontiguousarray(np.moveaxis(image, 0, 2) if self.channels_first else image)
                yield Item(f"{self.name}[{row}]", self.labels[numbers[row]], InMemory(image))

    def fingerprint(self) -> str:
        subset = [np.array(self.rows)] if len(self.rows) < self.length else []
        return digest([self.path.resolve(), stamp(self.path), self.name, self.condition, self.labels.values, *subset])

    def _choose_stack(self) -> str:
        stacks, split = self.stacks, self.options.split
        if not stacks:
            has = some([f"{name} {array.shape}" for name, array in self.arrays.items()], 10)
            raise UserError(f"{self.path} has no array of images, of shape (N, H, W) or (N, H, W, C). It has: {has}.")
        if split:
            stacks = [split] if split in stacks else [name for name in stacks if _is_of(name, split)] or stacks
        # `x` beside `masks` is the one meant. Beside `x_test` it is a split.
        usual = [name for name in stacks if _IMAGE_WORD.search(name) or name == "arr_0"]
        if len(stacks) > 1 and (len(usual) != 1 or len({_splits(name) for name in stacks}) > 1):
            raise UserError(f"{self.path} has several arrays of images: {some(stacks)}. Choose one with --split NAME.")
        return (usual or stacks)[0]

    def _labels(self, file: Path) -> Labels:
        """`file` is the label table, a file of label arrays, or the images' own."""
        options, choice, where, names = self.options, self.choice, str(file), list(map(str, range(self.length)))
        wanted = None if options.split is None or _is_of(self.name, options.split) else options.split
        if file.suffix.lower() not in (".npy", ".npz"):
            table, skip = file.read_bytes(), options.skip_unmatched
            self.rows, labels = read_labels(table, where, names, choice, skip, split=wanted, numbered=True)
            self.split, self.left_out = labels.split or self.split, [*self.left_out, *labels.left_out]
            return labels
        arrays = _arrays_in(file) if options.labels else self.arrays
        if options.strict and choice.encoding and all(array.dtype.kind != "S" for array in arrays.values()):
            raise UserError(f"{file} has no text in bytes. Leave `--encoding {choice.encoding}` out.")
        if options.skip_unmatched:
            raise UserError("--skip-unmatched is for a label table, and arrays match by position. Leave it out.")

        def cells(name: str) -> Any:
            return arrays[name].cells(choice.encoding, self.rows)

        beside = [name for name, array in arrays.items() if len(array.shape) in (1, 2) and self._may_describe(name)]
        fitting = [name for name in beside if arrays[name].shape[0] == self.length]
        if column := split_column(fitting, lambda name: list(map(text_of, cells(name))), choice.columns):
            self.rows, self.split, left_out = rows_of_split(column[1], wanted, where)
            self.left_out += left_out
            fitting.remove(column[0])
        elif wanted:
            has = some(self.stacks, 10)
            raise UserError(f"{self.path} has no array of images named like {wanted!r}. It has: {has}.")
        if choice.kind == "none":
            return Labels.none(len(self.rows))
        usual = self._named_as_labels(beside) or list(arrays if options.labels else ())
        if len(usual) != 1 or choice.columns:
            # Statistics beside the images, as in guided-diffusion's batches, are no labels.
            asked = options.strict or choice.columns or choice.kind or options.labels
            columns = {name: cells(name) for name in pick_columns(fitting, choice, where)} if asked else {}
        elif usual[0] in fitting:
            columns = {"label": cells(usual[0])}
        else:
            raise UserError(
                f"{self.path} has {self.length} images, but {options.labels or usual[0]} has shape "
                f"{arrays[usual[0]].shape}. Give one label, or one row of values, for each image."
            )
        numbered = all(isinstance(values, np.ndarray) for values in columns.values())
        labels = interpret(columns, [names[row] for row in self.rows], choice, where, numbered)
        return self._titled(labels, arrays) if numbered and len(columns) == 1 else labels

    def _may_describe(self, name: str) -> bool:
        """`y_test` is not about `x_train`, whatever its length."""
        others = {_qualifier(stack, _IMAGE_WORD) for stack in self.stacks} - {_qualifier(self.name, _IMAGE_WORD), ""}
        return (
            (name not in _CLASS_NAMES or name in self.choice.columns)
            and _qualifier(name, _LABEL_WORD) not in others
            and (not _splits(name) or not self.split or _splits(name) == _splits(self.name))
        )

    def _named_as_labels(self, names: list[str]) -> list[str]:
        """As `y_train` is for `x_train`, and `arr_1` for `arr_0`."""
        labels = [name for name in names if _LABEL_WORD.search(name) and not name.lower().endswith("names")]
        usual = [it for it in labels if _qualifier(it, _LABEL_WORD) == _qualifier(self.name, _IMAGE_WORD)] or labels
        position = None if self.options.labels else re.fullmatch(r"arr_(\d+)", self.name)
        if position and f"arr_{int(position[1]) - 1}" not in self.stacks:
            usual += [name for name in names if name == f"arr_{int(position[1]) + 1}"]
        return usual

    def _titled(self, labels: Labels, arrays: dict[str, "_Array"]) -> Labels:
        """With the names that an array such as `class_names` gives the indices."""
        for array in (holder[name] for holder in (arrays, self.arrays) for name in _CLASS_NAMES if name in holder):
            if len(array.shape) == 1 and array.dtype.kind in "US":
                titled = labels.titled(array.cells(self.choice.encoding, range(array.shape[0])), str(array.path))
                if titled is not labels:
                    return titled
        return labels


class _Array:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        with self._open() as file:
            is_old = npy.read_magic(file) == (1, 0)
            header = npy.read_array_header_1_0(file) if is_old else npy.read_array_header_2_0(file)
            (self.shape, self.by_columns, self.dtype), self.start = header, file.tell()

    def rows(self) -> Iterator[np.ndarray]:
        with self._open() as file:
            if self.by_columns:
                yield from npy.read_array(file, allow_pickle=False)
                return
            file.read(self.start)
            size = math.prod(self.shape[1:]) * self.dtype.itemsize
            for _ in range(self.shape[0]):
                yield np.frombuffer(file.read(size), self.dtype).reshape(self.shape[1:])

    def cells(self, encoding: str | None, rows: Sequence[int]) -> Any:
        """These rows: numbers as an array, and text as a list."""
        with self._open() as file:
            array, where = npy.read_array(file, allow_pickle=False), f"{self.name} in {self.path}"
        array = array[np.array(rows)] if len(rows) < len(array) else array
        if array.dtype.kind == "S":
            array = np.vectorize(lambda cell: decode_text(cell, where, encoding), [str])(array)
        if array.dtype.kind == "U":
            return (array[:, 0] if array.shape[1:] == (1,) else array).tolist()
        if array.dtype.kind not in "biuf":
            raise UserError(f"{where} has the type {array.dtype}. Save labels as numbers or as text.")
        return array

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with _reading(self.path) as npz, npz.open(f"{self.name}.npy") if npz else open(self.path, "rb") as file:
            yield file


def _arrays_in(path: Path) -> dict[str, _Array]:
    """An .npy counts as an .npz with the one array `arr_0`."""
    with _reading(path) as archive:
        names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")] if archive else ["arr_0"]
    return {name: _Array(path, name) for name in names}


@contextmanager
def _reading(path: Path) -> Iterator[zipfile.ZipFile | None]:
    try:
        with zipfile.ZipFile(path) if path.suffix.lower() == ".npz" else nullcontext() as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise UserError(f"{path} is cut, damaged or holds pickles ({error}). Save it with np.savez.") from None


def _qualifier(name: str, word: re.Pattern[str]) -> str:
    """What `x_train` and `y_train` have in common, or `trainImages` and `train_labels`."""
    return re.sub(r"[\W_]", "", word.sub("", name, count=1)).lower()


def _splits(name: str) -> frozenset[str]:
    return frozenset(splits_named(name) or splits_named(name[1:] if name[0] in "xyXY" else name[:-1]))


def _is_of(name: str, split: str) -> bool:
    """Whether `--split` means this array."""
    return split in (name, *re.split(r"[\W_]", name)) or _splits(name) == {split_of(split)}
