"""The two networks."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from distgan.config.base import Section


class NetworkSettings(Section):
    architecture: str = "resnet"
    """`resnet`, `deep`, `light`, `superres`, `light_superres` (G), `r3gan`, `r3gan2`, `transformer`, `file.py:Name`."""
    width: int = Field(64, ge=1, le=2048)
    """Channels for a multiplier of 1; at most 2,048."""
    multipliers: tuple[PositiveInt, ...] | None = Field(None, min_length=1)
    """Of the width, stage by stage; by default BigGAN's, or 1 in R3GAN. The 4×4 end stretches to fit the size."""
    base_size: int | None = Field(None, ge=4, le=1024)
    """The side that these settings describe. Another adds or drops stages at the image's end. Fine-tuning sets it."""
    depth: PositiveInt = 2
    """Blocks in each stage of `deep`, `r3gan` and `r3gan2`, or in all of a `transformer` or `light_superres`."""
    group_width: PositiveInt | Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = 16
    """Channels in a group of R3GAN's 3×3 convolutions: one number, or one for each stage as with `multipliers`."""
    patch: PositiveInt | None = Field(None, le=64)
    """Side of a `transformer`'s patches. By default 2, or as much more as keeps to 16×16 tokens."""
    learned_shortcuts: bool = False
    """StudioGAN's variant of `deep`: shortcuts are 1×1 convolutions, and D pools before a block's last ReLU."""
    attention: tuple[PositiveInt, ...] = ()
    """Resolutions at which self-attention follows."""
    attention_stages: tuple[NonNegativeInt, ...] = ()
    """Further stages, counted from 0, that self-attention follows."""
    spectral_norm: bool = True
    """Divide each weight by its largest singular value."""
    spectral_eps: PositiveFloat = 1e-12
    """Floor of the norms in the power iteration."""
    init: Literal["orthogonal", "normal", "glorot"] = "orthogonal"
    """`normal` is N(0, 0.02); `glorot` has gain √2 on residual convolutions."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Free settings for an architecture or head of your own. A plain module gets them as its keyword arguments."""


class GeneratorSettings(NetworkSettings):
    z_dim: PositiveInt = 128
    """Length of z. When z is split, it is floored to a multiple of the stages + 1."""
    split_z: bool = False
    """Give each block its own chunk of z."""
    embedding: NonNegativeInt = 128
    """Width of the shared embedding of the condition; 0 gives each BN its own per-class table."""
    spectral_tables: bool = False
    """Spectral norm covers the per-class tables too."""
    bn_eps: PositiveFloat = 1e-5
    """Added to the variance in batch normalisation."""
    output_bn_eps: PositiveFloat | None = None
    """The same for the last BN, if it differs. BigGAN-PyTorch keeps 1e-5 there."""


class DiscriminatorSettings(NetworkSettings):
    pool_to_4: bool = False
    """At 32 pixels, pool three times, down to 4×4 as larger sizes do. SNGAN and BigGAN pool twice."""
    wide: bool = True
    """A block's hidden width is its output width (BigGAN), not its input width (SNGAN)."""
    thin_first: bool = False
    """The first block's hidden width is the image's channel count, as with BigGAN-PyTorch's `--D_thin`."""
    rectified_shortcut: bool = False
    """The shortcut also passes the block's first ReLU, as in StudioGAN."""
    backbone: str | None = None
    """A frozen timm network whose maps a `light` D judges too: a name on the Hugging Face Hub, or a folder."""
    backbone_size: int | None = Field(None, ge=32, le=1024)
    """The side at which it sees the images. By default twice their own, but from 96 to 256."""
    head: str = "projection"
    """`projection`, `concat-input`, `concat-hidden`, `acgan`, `reacgan`, `adcgan`, `none`, or `file.py:Name`."""
    head_bias: bool = True
    """The logit has a bias."""
    head_width: PositiveInt | None = None
    """Width of the head's embedding: by default 128 for `concat-hidden` and 512 for `reacgan`."""
    head_weight: NonNegativeFloat | None = None
    """Weight of the head's classification loss: by default 1, and 0.5 for `reacgan`."""
    margin: float = 0.98
    """ReACGAN's margin."""
    temperature: PositiveFloat = 0.5
    """ReACGAN's temperature."""
    others: tuple[str, ...] = ()
    """Further discriminators, each a plain module as `file.py:Name`. The loss is the mean over all."""
