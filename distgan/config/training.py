"""The recipe: batches, optimisers, losses and augmentation."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from distgan.config.base import Section
from distgan.core.pretrained import ALIGNMENT_MODEL

Fraction = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Factor = Annotated[float, Field(ge=1e-6, le=1)]
MIN_WIDTH, MAX_WIDTH = 0.001, 0.28  # equal weights for all steps have 0.289
Width = Annotated[float, Field(ge=MIN_WIDTH, le=MAX_WIDTH)]
Part = Literal["color", "translation", "cutout", "geometry", "mirror", "ada", "ada-latent"]


class TrainSettings(Section):
    steps: PositiveInt = 100_000
    """Generator steps."""
    minutes: float | None = Field(None, gt=0, le=10**6)
    """The time for the whole command. The run times its first steps, and records the `train.steps` that fit."""
    batch_size: int = Field(64, ge=1, le=2**18)
    """Real images in each D step, over all ranks and accumulation; at most 262,144."""
    g_batch_multiple: PositiveInt = 1
    """G's batch and BN group in its own step, as a multiple of D's."""
    d_steps: PositiveInt = 1
    """D steps for each G step."""
    g_reals: Literal["shared", "own"] = "shared"
    """Where G's step needs real images, they are those of D's last step, or a batch of its own as in R3GAN."""
    reuse_fakes: bool = False
    """G learns from the fakes of D's last step, which saves a pass of G, and one of a frozen backbone."""
    bn_group: PositiveInt | None = None
    """Samples that share BN statistics, across ranks if need be. By default, and at most, the whole batch."""
    micro_batch: PositiveInt | None = None
    """Real images in one pass on one device. By default as many as fit. It never changes the mathematics."""
    recompute: bool | None = None
    """Activation checkpointing. By default only where nothing else fits."""
    fake_conditions: Literal["drawn", "copied"] = "drawn"
    """Classes of fakes: drawn at the data's frequencies, or copied from the real batch, as other conditions are."""
    ema_widths: tuple[Width, ...] = Field((), max_length=8)
    """Of power-function averages of G, as shares of the run so far. `0.05,0.1` unless a decay or half-life is set."""
    ema_decay: Fraction | None = None
    """If set, snapshots take an exponential average with this decay at each step, and not the first of the widths."""
    ema_half_life: PositiveInt | None = None
    """In place of that decay, a half-life in real images. It rises from 0 over a burn-in."""
    ema_start: NonNegativeInt = 1000
    """Until this step the exponential average is a copy."""
    ema_ramp: NonNegativeFloat = 0
    """If above 0, its half-life is at most this share of the steps so far."""
    max_loss: PositiveFloat = 1e4
    """A loss beyond this stops the run as diverged, like one that is not finite."""
    init_from: str | None = None
    """A run or snapshot to fine-tune."""
    freeze_d_stages: NonNegativeInt = 0
    """How many of D's first stages stay as they are."""

    @property
    def real_batches(self) -> int:
        """Of one step."""
        return self.d_steps + (self.g_reals == "own")


class OptimSettings(Section):
    g_optimizer: str = "Adam"
    """A class of `torch.optim`, which gets the settings below, or a function of the parameters as `file.py:name`."""
    d_optimizer: str = "Adam"
    """The same for D."""
    g_lr: PositiveFloat = 2e-4
    """The learning rate of G."""
    d_lr: PositiveFloat = 2e-4
    """The learning rate of D."""
    betas: tuple[Fraction, Fraction] = (0.0, 0.999)
    """Adam's decays."""
    eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    weight_decay: NonNegativeFloat = 0
    """As the optimiser defines it: `Adam` adds it to the gradient, and `AdamW` applies it to the weights."""
    clip: PositiveFloat | None = None
    """Each network's gradient is scaled down to at most this norm."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rates fall to zero at the last step."""
    decay_start: NonNegativeInt = 0
    """The step at which they start to fall."""
    warmup: NonNegativeInt = 0
    """Steps over which they first rise."""
    g_warmup: NonNegativeInt = 0
    """Steps in which G waits for D: its rate rises by the fourth power. 100 when fine-tuning a G without its D."""


class LossSettings(Section):
    adversarial: str = "hinge"
    """`hinge`, `softplus`, `relativistic`, or your own as `file.py:Name`."""
    r1: NonNegativeFloat = 0
    """γ of the gradient penalty γ/2·|∇D|² on real images."""
    r2: NonNegativeFloat = 0
    """The same on generated images."""
    penalty_every: PositiveInt = 16
    """Steps between gradient penalties, which are scaled up to match."""
    penalty: Literal["exact", "difference"] = "exact"
    """`difference` estimates |∇D|² from D's change under a little noise, which suits a D with much attention."""
    penalty_sigma: PositiveFloat = 0.01
    """The deviation of that noise."""
    penalty_at: Literal["augmented", "original"] = "augmented"
    """Take the gradient at the images that D sees, or through the augmentation at the original ones, as R3GAN does."""
    lecam: NonNegativeFloat = 0
    """Weight of the LeCam regulariser."""
    lecam_decay: Fraction = 0.99
    """Decay of its anchors at each D step."""
    lecam_start: NonNegativeInt = 1000
    """The step from which it applies."""
    orthogonal: NonNegativeFloat = 0
    """Weight of orthogonal regularisation on G; BigGAN's is 1e-4."""
    sketch: NonNegativeFloat = 0
    """Weight of a fading pull of G's thumbnails to ones that z picks from the data's. It keeps early samples varied."""
    reconstruction: NonNegativeFloat = 0
    """In super-resolution, the weight of an enlargement's mean squared distance from its original."""
    consistency: NonNegativeFloat = 0
    """Weight of the distance of a `transformer` G's drafts from its image; CAT's is 0.1."""
    alignment: NonNegativeFloat = 0
    """Weight of the distance of a `transformer` D's last tokens from those of a frozen DINOv2; GAT's is 1."""
    alignment_network: str = ALIGNMENT_MODEL
    """That DINOv2: a name on the Hugging Face Hub, or a folder."""
    d_terms: dict[str, str] = Field(default_factory=dict)
    """Your own terms of D's loss, as `name: file.py:function`. Each is logged under its name."""
    g_terms: dict[str, str] = Field(default_factory=dict)
    """The same for G's loss."""


class BurnInSettings(Section):
    images: NonNegativeInt = 0
    """Real images over which the rates, β₂ and γ move from their settings by the factors below. 0 moves nothing."""
    curve: Literal["cosine", "power"] = "cosine"
    """`cosine` is R3GAN's. `power` is R3GAN2's: the rates fall by a power, and γ and ln β₂ move geometrically."""
    warmup: Fraction = 0
    """The first share of the burn-in, in which the rates rise from 0 and all else waits."""
    rate: Factor = 1
    """The rates at the end, as a multiple of `optim.g_lr` and `optim.d_lr`."""
    gamma: PositiveFloat = 1
    """γ at the end, as a multiple of `loss.r1` and `loss.r2`."""
    beta2_gap: Factor = 1
    """1 − β₂ at the end, as a multiple of that in `optim.betas`. 0.1 takes 0.9 to 0.99."""
    steepness: float = Field(5, ge=1)
    """How many times faster than on average the rates fall at first, on the `power` curve."""
    tail: PositiveFloat | None = None
    """If set, the rates go on falling after the burn-in, by 1/√(1 + t/tail), where t counts burn-ins."""


class AugmentSettings(Section):
    flip: bool = False
    """Mirror half of the real images. The generator learns the mirrored ones too."""
    dequantise: bool = False
    """Spread each real pixel evenly over its grey level."""
    policy: tuple[Part, ...] = ()
    """Differentiable augmentation of all that D sees. DiffAugment is `[color, translation, cutout]`; ADA, `[ada]`."""
    probability: Probability = 1
    """With which each part applies to an image. It rises from 0 over a burn-in."""
    part_probability: dict[Part, Probability] = Field(default_factory=dict)
    """A factor of that probability for single parts, as in `{color: 0.5}`."""
    paired: bool = False
    """A real image and its fake get the same changes."""
    adaptive: bool = False
    """Let the probability follow D's overfitting instead."""
    target: Fraction = 0.6
    """The mean sign of D's real logits that the probability steers to."""
    ramp_images: PositiveInt = 500_000
    """Real images in which the probability can go from 0 to 1."""
