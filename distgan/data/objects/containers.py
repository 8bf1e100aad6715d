"""One pass over a user's data set, whichever library made it."""

import copy
import operator
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from distgan.core.errors import UserError, notify
from distgan.data.remote.locations import is_shard
from distgan.data.sources.files import list_tar
from distgan.data.sources.items import some
from distgan.runtime.randomness import random_state_kept


class Container(NamedTuple):
    rows: Callable[[], Iterable[Any]]
    """Starts a pass."""
    length: int | None = None
    class_names: Mapping[str, Sequence[Any]] = {}
    """For the columns that hold class indices. The second of a pair is the column `label`."""
    index_lists: Collection[str] = ()
    """Those of them that hold several indices for each image."""


def open_container(data: Any) -> Container:
    # An object of a library that nobody has imported cannot exist, and importing these takes seconds.
    datasets, webdataset = sys.modules.get("datasets"), sys.modules.get("webdataset")
    if datasets and isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        return open_container(_training_split(data))
    if datasets and isinstance(data, datasets.Dataset | datasets.IterableDataset):
        return _hugging_face(data)
    if webdataset and isinstance(data, webdataset.DataPipeline):
        return _pipeline(data)
    if isinstance(data, DataLoader):
        raise UserError("`data` is a DataLoader, and distgan makes its own batches. Give the loader's `.dataset`.")
    if isinstance(data, Iterator) and not isinstance(data, IterableDataset):
        raise UserError("`data` is an iterator, which can be read only once. Give a list or a torch Dataset.")
    if isinstance(data, tuple | list) and len(data) == 2:
        # A list of two may also be two images.
        (images, labels), dimensions = data, getattr(data[0], "ndim", 0)
        if dimensions == 4 or (isinstance(data, tuple) and (dimensions or isinstance(images, list))):
            return _arrays(images, labels)
    whole = data
    while isinstance(whole, Subset):
        whole = whole.dataset
    classes = getattr(whole, "classes", None)  # as torchvision's sets have them
    names = {"label": classes} if isinstance(classes, list | tuple) else {}
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset | Mapping):
        return Container(lambda: (data[index] for index in range(len(data))), len(data), names)
    if isinstance(data, Iterable) and not isinstance(data, Mapping):
        return Container(lambda: data, None, names)
    raise UserError(
        f"`data` is of the type {type(data).__name__}. Give a path, a `datasets.Dataset`, a torch Dataset with a "
        "length, an IterableDataset, a WebDataset or `(images, labels)`."
    )


@contextmanager
def reading_alone() -> Iterator[None]:
    """Leaves the user's random generators as they were.

    webdataset's splitters take the number of ranks from the environment, and this one rank must read everything.
    """
    with random_state_kept(torch.device("cpu")), mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="1"):
        yield


def _arrays(images: Any, labels: Any) -> Container:
    if labels is not None and (count := operator.length_hint(labels, 1)) != len(images):
        raise UserError(f"`data` has {len(images):,} images and {count:,} labels. Give one for each image, or None.")
    return Container(lambda: images if labels is None else zip(images, labels, strict=True), len(images))


def _training_split(splits: Mapping[str, Any]) -> Any:
    if len(splits) == 1:
        return next(iter(splits.values()))
    if "train" not in splits:
        raise UserError(f"`data` has the splits {some(list(splits))}. Choose one, as in `data=dataset[NAME]`.")
    notify(f"`data` has the splits {some(list(splits))}. Only `train` is read.")
    return splits["train"]


def _hugging_face(data: Any) -> Container:
    import datasets

    features = data.features or {}
    kinds = {column: getattr(kind, "feature", kind) for column, kind in features.items()}
    names = {column: kind.names for column, kind in kinds.items() if isinstance(kind, datasets.ClassLabel)}
    lists = [column for column in names if kinds[column] is not features[column]]
    if isinstance(data, datasets.IterableDataset):
        if getattr(data._distributed, "world_size", 1) > 1:
            raise UserError("`data` is one rank's share. Leave `split_dataset_by_node` out: distgan deals the images.")
        return Container(lambda: data, None, names, lists)
    if data.format["type"] != "custom":  # the files as they are: the workers decode them, as they would for `pack`
        columns = data.column_names if data.format["output_all_columns"] else data.format["columns"]
        data = data.with_format(None).select_columns(columns)
        for column, kind in data.features.items():
            if isinstance(kind, datasets.Image) and not kind.mode:
                data = data.cast_column(column, datasets.Image(decode=False))
    return Container(lambda: data, len(data), names, lists)


def _pipeline(data: Any) -> Container:
    """Each shard once and in order. Repeating, resampling and shuffling are the trainer's job."""
    import webdataset

    first, *stages = data.pipeline
    if isinstance(first, DataLoader):
        raise UserError("`data` is a WebLoader, and distgan makes its own batches. Give the WebDataset inside it.")
    if isinstance(first, webdataset.shardlists.DirectoryShardList):
        raise UserError("`data` is a WebDataset that waits for shards in a folder. Give it a list or a pattern.")
    if isinstance(first, webdataset.ResampledShards | webdataset.SimpleShardList):
        first = webdataset.SimpleShardList(list(first.urls))
        for path in filter(os.path.isfile, filter(is_shard, first.urls)):
            list_tar(path)  # webdataset takes a cut or zeroed shard for a short one
    if isinstance(data, webdataset.WebDataset):  # before it opens the shards, it only deals them out
        openers = (webdataset.cache.StreamingOpen, webdataset.cache.FileCache)
        stages = stages[next((at for at, stage in enumerate(stages) if isinstance(stage, openers)), 0) :]
    once, shuffle = copy.copy(data), webdataset.shuffle().f
    once.pipeline = [first, *(stage for stage in stages if getattr(stage, "f", None) is not shuffle)]
    return Container(once.iterator1)
