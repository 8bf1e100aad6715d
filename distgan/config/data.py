"""Where the training data is, and what a data set says about itself."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from distgan.config.base import Section

# These change how the data is read, but not what training sees. A run may go on with other values.
READING_KEYS = ("path", "workers", "resident", "cache_gb")
MAX_CLASSES = 100_000


class DataSettings(Section):
    path: str | None = None
    """A folder written by `distgan pack`, or shards from another tool: a folder, glob, brace pattern or URL."""
    size: int | None = Field(None, ge=8, le=1024)
    """Side of the training images in pixels. By default the data's."""
    channels: Literal[1, 3] | None = None
    """Grey or colour. By default the data's."""
    classes: int | None = Field(None, ge=1, le=MAX_CLASSES)
    """Number of classes. By default the data's."""
    workers: NonNegativeInt | None = None
    """Readers for each rank. By default as many as there are spare cores."""
    balanced: bool = False
    """Draw every class equally often."""
    resident: bool | None = None
    """Hold the whole set on the device. By default a small set is held. The order is the same either way."""
    cache_gb: NonNegativeFloat = 20
    """Most disk space for the local copies of remote shards."""
    condition: Literal["class", "multilabel", "vector", "none"] | None = None
    """What the labels in another tool's shards mean, where that is not plain. `none` ignores any set's labels."""
    label: str | None = None
    """Which members or JSON keys of another tool's shards hold the labels, such as `npy` or `age,height`."""
    skip_damaged: bool = False
    """Leave out the images in another tool's shards that cannot be decoded."""


class Condition(Section):
    """What comes with each image.

    `class` and `none` (all zeros) are int64 of shape (N,). `multilabel` (0 or 1) and `vector` are float32 of shape
    (N, len(names)). `image` is a smaller copy of the image, NCHW in [-1, 1], which training makes itself.
    """

    kind: Literal["class", "none", "multilabel", "vector", "image"] = "none"
    names: tuple[str, ...] = ()
    """The classes, the labels or the vector's components, in index order."""
    mean: tuple[float, ...] = ()
    """Of each component of a vector over the set. The networks standardise with it; users give raw values."""
    std: tuple[float, ...] = ()


class DataSpec(Section):
    """What a model was trained on. It travels from the manifest to every snapshot, and from there to evaluation."""

    size: int
    channels: Literal[1, 3]
    condition: Condition = Condition()
    intensity_range: tuple[float, float] | None = None
    """The stored values that became black and white, for scientific images."""
    bands: tuple[int, ...] | None = None
    """The stored bands that became the channels."""
