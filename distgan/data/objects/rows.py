"""The image and the label cells in one row of a user's data set."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from distgan.core.errors import UserError
from distgan.data.images.colour import shown
from distgan.data.images.decoding import from_pillow
from distgan.data.labels import sidecars
from distgan.data.labels.columns import LabelChoice, pick_among_others
from distgan.data.sources.items import Payload, is_image, read_file, some

_IMAGE_COLUMNS = ("pixel_values", "image", "img")  # a transform adds the first, and leaves the original beside it
_BATCHED = "Give single images: distgan makes its own batches, so leave `.batched()` or `.batch()` out."


def split_row(row: Any, choice: LabelChoice, classes: Collection[str], where: str) -> tuple[Payload, dict[str, Any]]:
    """A row is an image, a pair, or a mapping of columns or of a sample's members. `classes` are declared as such."""
    if not isinstance(row, Mapping):
        image, *rest = row if isinstance(row, tuple | list) and row else (row,)
        if len(rest) > 1:
            raise UserError(f"{where} has {len(row)} parts. Give `(image, label)` or an image alone. {_BATCHED}")
        row = {"image": image}
        for label in rest:
            is_record = isinstance(label, Mapping) or (isinstance(label, bytes) and label.startswith(b"{"))
            row["json" if is_record else "label"] = label
    image = _image_column(row, where)
    payload = _payload(row[image], where)
    if choice.kind == "none":
        return payload, {}
    cells = {key: value for key, value in row.items() if key != image and not key.startswith("__")}
    if "json" in cells and ("cls" not in cells or choice.columns):
        record = _cell("json", cells.pop("json"), choice, where)
        cells = {**(record if isinstance(record, Mapping) else {"label": record}), **cells}
    columns = pick_among_others(list(cells), classes, choice, where)
    return payload, {key: _cell(key, cells[key], choice, where) for key in columns if cells[key] is not None}


def _image_column(row: Mapping[str, Any], where: str) -> str:
    found = [key for key in _IMAGE_COLUMNS if key in row][:1]
    found = found or [key for key in row if is_image(f".{key}") and "." not in key]
    found = found or [key for key, value in row.items() if is_image(f".{key}") or _looks_like_image(value)]
    if len(found) != 1:
        raise UserError(
            f"{where} has {'several images' if found else 'no image'} among {some(list(row), 20)}. Name the one to "
            "train on `image`, or give `(image, label)`."
        )
    return found[0]


def _looks_like_image(value: Any) -> bool:
    is_file = isinstance(value, Mapping) and "bytes" in value
    return is_file or isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 1


def _payload(image: Any, where: str) -> Payload:
    """A file's bytes, or HWC values of this function's own."""
    if isinstance(image, Mapping) and "bytes" in image:
        image = image["bytes"] or read_file(image["path"])
    if isinstance(image, bytes):
        return image
    if isinstance(image, Image.Image):
        stored = from_pillow(image)
        return stored.values if stored.is_plain or stored.values.itemsize > 1 else shown(stored, None)
    values = _as_array(image)
    if values.ndim == 3 and values.shape[0] in (1, 3) and values.shape[2] not in (1, 3):
        values = values.transpose(1, 2, 0)
    if values.dtype.kind not in "biuf" or values.shape[2:] not in ((), (1,), (3,)) or values.ndim < 2:
        what = f"the shape {values.shape}" if values.ndim else f"the type {type(image).__name__}"
        raise UserError(
            f"The image of {where} has {what}. An image is a PIL image, or an array or tensor with one or three "
            f"channels, first or last. {_BATCHED if values.ndim == 4 or isinstance(image, list) else ''}".rstrip()
        )
    if values.dtype.kind in "iu" and values.dtype.char not in "BH":  # `datasets` widens arrays to int64
        if values.size and not 0 <= values.min() <= values.max() <= 255:
            raise UserError(f"The image of {where} holds integers outside 0 to 255. Give uint8, or floats up to 1.")
        values = values.astype(np.uint8)
    return np.array(np.atleast_3d(values), order="C")


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _cell(key: str, value: Any, choice: LabelChoice, where: str) -> Any:
    """A row of numbers as an array of its own, and all else in Python's types."""
    if isinstance(value, bytes):  # a member that the pipeline has not decoded
        value = sidecars.parse("label.npy" if value.startswith(b"\x93NUMPY") else f"label.{key}", value, choice)
    if isinstance(value, sidecars.Unreadable):
        raise UserError(f"The `{key}` of {where} cannot be read: {value.reason}. Mend it.")
    is_floats = isinstance(value, list | tuple) and value and all(isinstance(part, float) for part in value)
    if is_floats or isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if (value := _as_array(value)).ndim > 1:
            raise UserError(
                f"The label of {where} has the shape {value.shape}. Give a class or a row of numbers, or leave the "
                f"labels out with `{choice.kind_option}none`."
            )
        value = value.copy() if value.size > 1 and value.dtype.kind in "biuf" else value.tolist()
    return int(value) if isinstance(value, bool) else value
