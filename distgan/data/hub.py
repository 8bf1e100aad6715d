"""Hugging Face data sets and Parquet files, streamed through `datasets`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from distgan.config.data import Condition
from distgan.data.cells import clean
from distgan.data.conditions import Labels, interpret, is_class_column, pick_columns
from distgan.data.items import Held, Item, Source, digest, read_file, some, stamp
from distgan.data.locations import is_remote
from distgan.data.trees import SourceOptions
from distgan.errors import UserError, notify


class HubSource(Source):
    """`name` is NAME, NAME:CONFIG, a local data set's folder, or Parquet files."""

    def __init__(self, name: str, options: SourceOptions) -> None:
        try:
            import datasets
        except ImportError:
            raise UserError("Hugging Face data sets need an extra package: pip install 'distgan[hf]'") from None
        if options.labels:
            raise UserError(f"{name} has columns of its own. Choose among them with --columns, not --labels.")
        self.name, self.where = name, f"hf:{name}"
        self.saved = Path(name, "state.json").exists() or Path(name, "dataset_dict.json").exists()
        with self._errors():
            self.stream = self._load(datasets, options.split)
            features = self.stream.features or {}
        images = [column for column, kind in features.items() if isinstance(kind, datasets.Image)]
        images = images or [column for column, kind in features.items() if isinstance(kind, dict) and "bytes" in kind]
        images = images or [column for column, kind in features.items() if getattr(kind, "dtype", "") == "binary"]
        if not images:
            raise UserError(f"{self.where} has no column of images. It has: {some(list(features), 20)}.")
        self.image = next((column for column in images if column in ("image", "img")), images[0])
        if isinstance(features[self.image], datasets.Image):
            self.stream = self.stream.cast_column(self.image, datasets.Image(decode=False))
        self._choose_labels({name: kind for name, kind in features.items() if name not in images}, options)

    def items(self) -> Iterator[Item]:
        columns = [self.image, *([self.class_column] if self.class_column else [])]
        with self._errors():
            for index, row in enumerate(self.stream.select_columns(columns)):
                name, image = f"row {index}", row[self.image]
                label = self.labels[index] if self.labels else row[self.class_column] if self.class_column else 0
                if self.class_column and (label is None or not 0 <= label < len(self.condition.names)):
                    raise UserError(
                        f"{self.where}: {name} has no class. Choose another --split, or `--condition none`."
                    )
                data, path = (image.get("bytes"), image.get("path")) if isinstance(image, dict) else (image, None)
                if data is None and path and "://" in path:
                    from datasets.utils.file_utils import xopen

                    with xopen(path, "rb") as file:
                        data = file.read()
                yield Item(name, label, partial(read_file, path) if data is None and path else Held(data or b""))

    def fingerprint(self) -> str:
        """The URLs of a data set on the Hub name its commit."""
        marks = [file if is_remote(file) or not Path(file).exists() else (file, stamp(file)) for file in self.files]
        return digest([*marks, self.image, self.class_column, self.condition, self.labels and self.labels.values])

    def _load(self, datasets: Any, split: str | None) -> Any:
        if self.saved:
            loaded = datasets.load_from_disk(self.name)
            table = loaded[self._split(list(loaded), split)] if isinstance(loaded, dict) else loaded
            self.files, self.count = [file["filename"] for file in table.cache_files], len(table)
            return table.to_iterable_dataset()
        path, _, config = (self.name, "", "") if Path(self.name).exists() else self.name.partition(":")
        if self.name.endswith(".parquet"):
            builder = datasets.load_dataset_builder("parquet", data_files=self.name)
        else:
            builder = datasets.load_dataset_builder(path, config or None)
        splits = builder.as_streaming_dataset()
        split = self._split(list(splits), split)
        self.files = list(map(str, builder.config.data_files[split]))
        known = (builder.info.splits or {}).get(split)
        self.count = (known and known.num_examples) or None
        return splits[split] if splits[split].features else splits[split]._resolve_features()

    def _split(self, splits: list[str], split: str | None) -> str:
        split = split or (splits[0] if len(splits) == 1 else "train")
        if split not in splits:
            raise UserError(f"{self.where} has the splits {some(splits, 20)}. Choose one with --split.")
        return split

    def _choose_labels(self, features: dict[str, Any], options: SourceOptions) -> None:
        """A `ClassLabel` is read along with the images. Other columns take a pass of their own."""
        choice = options.choice
        self.labels: Labels | None = None
        self.class_column: str | None = None
        self.condition = Condition()
        if choice.kind == "none":
            return
        likely = [name for name, kind in features.items() if hasattr(kind, "names") or is_class_column(name)]
        columns = pick_columns(
            list(features) if choice.columns or (choice.kind and not likely) else likely, choice, self.where
        )
        if not columns and not choice.kind:
            if features:
                notify(f"{self.where} counts as unlabelled, unless --columns names one of: {some(list(features), 20)}.")
            return
        if len(columns) == 1 and hasattr(features[columns[0]], "names") and choice.kind in (None, "class"):
            self.class_column = columns[0]
            self.condition = Condition(kind="class", names=tuple(map(clean, features[columns[0]].names)))
            return
        values: dict[str, list[Any]] = {name: [] for name in columns}
        with self._errors():
            for batch in self.stream.select_columns(columns).iter(4096) if columns else ():
                for name in columns:
                    titles = getattr(getattr(features[name], "feature", None), "names", None)
                    values[name] += [[titles[n] for n in cell] for cell in batch[name]] if titles else batch[name]
        rows = [f"row {index}" for index in range(max(map(len, values.values()), default=0))]
        self.labels = interpret(values, rows, choice, self.where)
        self.condition, self.count = self.labels.condition, len(rows)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # `datasets` passes on the errors of the network and of each file format
            reason = re.sub(r"\?\S+", "", str(error)).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            raise UserError(f"{self.where} cannot be read: {reason}. Check the name and your access.") from None
