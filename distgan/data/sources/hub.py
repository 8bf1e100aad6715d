"""Hugging Face data sets and Parquet files, streamed through `datasets`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from distgan.config.data import Condition
from distgan.core.errors import UserError, first_line, notify
from distgan.data.labels.cells import clean
from distgan.data.labels.columns import LabelChoice, Labels, condition_of, pick_among_others
from distgan.data.labels.values import interpret
from distgan.data.layouts.splits import choose_splits, other_splits, rows_of_split, split_column, split_of, splits_named
from distgan.data.remote.locations import is_remote
from distgan.data.sources.items import InMemory, Item, Source, digest, read_file, some, stamp
from distgan.data.sources.trees import SourceOptions


def open_hub(path: str, options: SourceOptions) -> Source | None:
    is_ours = not is_remote(path) and (path.startswith("hf:") or path.lower().endswith(".parquet"))
    return HubSource(path.removeprefix("hf:"), options) if is_ours else None


class HubSource(Source):
    """`name` is NAME, NAME:CONFIG, a local data set's folder, or Parquet files."""

    left_out: list[str]

    def __init__(self, name: str, options: SourceOptions) -> None:
        import datasets

        if options.labels:
            raise UserError(f"{name} has columns of its own. Choose among them with --columns, not --labels.")
        if options.strict and (encoding := options.choice.encoding):
            raise UserError(f"The text in {name} is UTF-8 by its format. Leave `--encoding {encoding}` out.")
        self.where, self.left_out, self.condition = f"hf:{name}", [], Condition()
        self.unchosen = options.split
        """A --split that neither the data set's splits nor the names of its files answer."""
        self.rows: Sequence[int] | None = None
        """Those of the chosen split, where a column tells the splits apart."""
        with self._errors():
            # Concatenating also finds the features that a stream leaves open.
            self.stream = datasets.concatenate_datasets(self._streams(datasets, name))
            features = self.stream.features or {}
        images = [column for column, kind in features.items() if isinstance(kind, datasets.Image)]
        images = images or [column for column, kind in features.items() if isinstance(kind, dict) and "bytes" in kind]
        images = images or [column for column, kind in features.items() if getattr(kind, "dtype", "") == "binary"]
        if not images:
            raise UserError(f"{self.where} has no column of images. It has: {some(list(features), 20)}.")
        self.image = next((column for column in images if column in ("image", "img")), images[0])
        if isinstance(features[self.image], datasets.Image):
            self.stream = self.stream.cast_column(self.image, datasets.Image(decode=False))
        if others := [column for column in images if column != self.image]:
            self.left_out.append(f"the other columns of images: {some(others)}")
        self.features = {name: kind for name, kind in features.items() if name not in images}
        self._keep_split(options.choice)
        self.labels: Labels | None = None
        self.class_column: str | None = None
        if options.choice.kind != "none":
            self._choose_labels(options.choice)

    def items(self) -> Iterator[Item]:
        columns = [self.image, *([self.class_column] if self.class_column else [])]
        wanted = None if self.rows is None else set(self.rows)
        with self._errors():
            rows = enumerate(self.stream.select_columns(columns))
            for number, (index, row) in enumerate(pair for pair in rows if wanted is None or pair[0] in wanted):
                name, image = f"row {index}", row[self.image]
                label = self.labels[number] if self.labels else row[self.class_column] if self.class_column else 0
                if self.class_column and (label is None or not 0 <= label < len(self.condition.names)):
                    raise UserError(
                        f"{self.where}: {name} has no class. Choose another --split, or `--condition none`."
                    )
                data, path = (image.get("bytes"), image.get("path")) if isinstance(image, dict) else (image, None)
                if data is None and path and "://" in path:
                    from datasets.utils.file_utils import xopen

                    with xopen(path, "rb") as file:
                        data = file.read()
                yield Item(name, label, partial(read_file, path) if data is None and path else InMemory(data or b""))

    def fingerprint(self) -> str:
        """The URLs of a data set on the Hub name its commit."""
        marks: list[Any] = [(it, stamp(it)) if not is_remote(it) and Path(it).exists() else it for it in self.files]
        marks += [] if self.rows is None else [np.array(self.rows)]
        return digest([*marks, self.image, self.class_column, self.condition, self.labels and self.labels.values])

    def _streams(self, datasets: Any, name: str) -> list[Any]:
        """One for each chosen split."""
        if Path(name, "state.json").exists() or Path(name, "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(name)
            tables = [loaded[split] for split in self._choose(list(loaded))] if isinstance(loaded, dict) else [loaded]
            self.files = [file["filename"] for table in tables for file in table.cache_files]
            self.count = sum(map(len, tables))
            return [table.to_iterable_dataset() for table in tables]
        path, _, config = (name, "", "") if Path(name).exists() else name.partition(":")
        load, is_parquet = datasets.load_dataset_builder, name.endswith(".parquet")
        builder = load("parquet", data_files=name) if is_parquet else load(path, config or None)
        files = {str(split): list(map(str, files)) for split, files in builder.config.data_files.items()}
        # `datasets` calls whatever it cannot tell apart "train", such as all the files that a pattern matches.
        is_unsplit = list(files) == ["train"] and (is_parquet or (builder.name == "parquet" and Path(path).exists()))
        if is_unsplit and (named := _files_by_split(files["train"])):
            builder, files, is_unsplit = load("parquet", data_files=named), named, False
        chosen = ["train"] if is_unsplit else self._choose(list(files))
        self.files = [file for split in chosen for file in files[split]]
        counts = [getattr((builder.info.splits or {}).get(split), "num_examples", 0) for split in chosen]
        self.count = sum(counts) if all(counts) else None
        if any(Path(file).name == "metadata.csv" for file in self.files):  # pandas would read 01 as 1
            kinds, text = builder.as_streaming_dataset(chosen[0]).features or {}, datasets.Value("string")
            features = {title: text if isinstance(kind, datasets.Value) else kind for title, kind in kinds.items()}
            builder = load(path, config or None, features=datasets.Features(features) or None)
        return [builder.as_streaming_dataset(split) for split in chosen]

    def _choose(self, splits: list[str]) -> list[str]:
        chosen = splits
        if len(splits) != 1:
            chosen, self.unchosen = choose_splits(splits, self.unchosen or "train", self.where), None
        self.split, self.left_out = "+".join(chosen), other_splits([name for name in splits if name not in chosen])
        return chosen

    def _keep_split(self, choice: LabelChoice) -> None:
        """A column such as `split` may divide the rows further."""

        def texts(name: str) -> list[str]:
            titles = getattr(self.features[name], "names", None)
            return [titles[cell] if titles else str(cell) for cell in self._columns([name])[name]]

        if column := split_column(self.features, texts, choice.columns):
            wanted = self.unchosen or (self.split if len(set(column[1])) > 1 else None)
            self.rows, self.split, left_out = rows_of_split(column[1], wanted, self.where)
            self.count, self.left_out = len(self.rows), self.left_out + left_out
            del self.features[column[0]]
            return
        own = self.split or "train"
        if self.unchosen and (split_of(self.unchosen) or self.unchosen) != (split_of(own) or own):
            has = f"only the split {self.split}" if self.split else "no splits"
            raise UserError(f"{self.where} has {has}, and none called {self.unchosen!r}. Leave --split out.")

    def _columns(self, columns: list[str]) -> dict[str, list[Any]]:
        """One pass that reads no images."""
        values: dict[str, list[Any]] = {name: [] for name in columns}
        with self._errors():
            for batch in self.stream.select_columns(columns).iter(4096) if columns else ():
                for name in columns:
                    titles = getattr(getattr(self.features[name], "feature", None), "names", None)
                    values[name] += [[titles[n] for n in cell] for cell in batch[name]] if titles else batch[name]
        return values if self.rows is None else {name: [values[name][row] for row in self.rows] for name in columns}

    def _choose_labels(self, choice: LabelChoice) -> None:
        """A `ClassLabel` is read along with the images. Other columns take a pass of their own."""
        features = self.features
        classes = [name for name, kind in features.items() if hasattr(kind, "names")]
        columns = pick_among_others(list(features), classes, choice, self.where)
        if not columns and not choice.kind:
            if features:
                notify(f"{self.where} counts as unlabelled, unless --columns names one of: {some(list(features), 20)}.")
            return
        if len(columns) == 1 and columns[0] in classes and choice.kind in (None, "class"):
            self.class_column, names = columns[0], tuple(map(clean, features[columns[0]].names))
            self.condition = condition_of("class", names, self.where)
            if not choice.kind and not choice.columns and len(names) > 1 and all(map(split_of, names)):
                raise UserError(
                    f"The classes of {self.where} ({some(names)}) look like splits. Give the folder itself, with "
                    f"--split, or add `{choice.kind_option}class` if they are the classes."
                )
            return
        values = self._columns(columns)
        rows = [f"row {index}" for index in self.rows or range(max(map(len, values.values()), default=0))]
        self.labels = interpret(values, rows, choice, self.where)
        self.condition, self.count = self.labels.condition, len(rows)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # `datasets` passes on the errors of the network and of each file format
            reason = re.sub(r"\?\S+", "", first_line(error)).rstrip(". ") or type(error).__name__
            raise UserError(f"{self.where} cannot be read: {reason}. Check the name and your access.") from None


def _files_by_split(files: list[str]) -> dict[str, list[str]]:
    """By the split that each file's name or folder mentions. Empty if none mentions any."""
    shared = len(os.path.commonpath(map(os.path.dirname, files)))
    groups: dict[str, list[str]] = {}
    for file in files:
        groups.setdefault("_".join(sorted(splits_named(file[shared:]))) or "other", []).append(file)
    return {} if list(groups) == ["other"] else groups
