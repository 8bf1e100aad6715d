"""Where the training data is, and what a data set says about itself."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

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
    latents: bool | None = None
    """Train in a VAE's latents, which `distgan pack --latents` stores. By default yes if the data has them."""
    latent_std: PositiveFloat = 0.5
    """The standard deviation that each channel of the latents is brought to, around a mean of 0."""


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


class Latents(Section):
    """The VAE that stands between the networks and the images, and how its latents are normalised."""

    vae: str
    """A name on the Hugging Face Hub, or a folder's absolute path."""
    revision: str
    """The commit, or for a folder the checksum."""
    checksum: str
    """Of the VAE's config and weights, wherever they lie."""
    image_size: PositiveInt
    image_channels: Literal[1, 3]
    size: PositiveInt
    mirrored: bool = True
    """The set also holds the latent of each mirrored image."""
    mean: tuple[float, ...]
    """Of each channel. The networks see (latent - mean) / std * scale."""
    std: tuple[PositiveFloat, ...]
    scale: PositiveFloat = 0.5

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def units(self) -> list[float]:
        """What is 1 to the networks, in each of the VAE's channels."""
        return [std / self.scale for std in self.std]

    @property
    def stored_shape(self) -> tuple[int, int, int, int]:
        """Of one sample: the image and its mirror image, the rows, the columns, and all means, then all deviations."""
        return 1 + self.mirrored, self.size, self.size, 2 * self.channels

    def __str__(self) -> str:
        return f"{self.vae} at revision {self.revision}"


class DataSpec(Section):
    """What a model was trained on. It travels from the manifest to every snapshot, and from there to evaluation."""

    size: int
    channels: PositiveInt
    condition: Condition = Condition()
    intensity_range: tuple[float, float] | None = None
    """The stored values that became black and white, for scientific images."""
    bands: tuple[int, ...] | None = None
    """The stored bands that became the channels."""
    latents: Latents | None = Field(None, exclude_if=lambda value: value is None)  # earlier releases know no such key

    def for_networks(self) -> Self:
        """With the side and the channels of the latents, if there are any."""
        own = self.latents
        return self.model_copy(update={"size": own.size, "channels": own.channels}) if own else self

    def in_pixels(self) -> Self:
        """With the side and the channels of the images, as manifests and snapshots have them."""
        own = self.latents
        return self.model_copy(update={"size": own.image_size, "channels": own.image_channels}) if own else self


def assumed_spec(data: DataSettings, classes: int) -> DataSpec:
    """Where there is no data to look at. Latents are shaped as those of Stable Diffusion's VAE."""
    size, channels = data.size or (256 if data.latents else 32), data.channels or 3
    images = {"image_size": size, "image_channels": channels, "size": max(4, size // 8)}
    latents = {"vae": "", "revision": "", "checksum": "", "mean": [0] * 4, "std": [1] * 4, **images}
    condition = Condition(kind="class", names=tuple(map(str, range(data.classes or classes))))
    return DataSpec(
        size=size, channels=channels, condition=condition, latents=Latents(**latents) if data.latents else None
    )
