"""All settings of a run."""

from distgan.config.base import Section
from distgan.config.data import DataSettings
from distgan.config.evaluation import EvalSettings
from distgan.config.model import DiscriminatorSettings, GeneratorSettings
from distgan.config.run import CheckpointSettings, LogSettings, RunSettings, SnapshotSettings
from distgan.config.training import AugmentSettings, BurnInSettings, LossSettings, OptimSettings, TrainSettings


class Settings(Section):
    data: DataSettings = DataSettings()
    run: RunSettings = RunSettings()
    generator: GeneratorSettings = GeneratorSettings()
    discriminator: DiscriminatorSettings = DiscriminatorSettings()
    train: TrainSettings = TrainSettings()
    optim: OptimSettings = OptimSettings()
    loss: LossSettings = LossSettings()
    augment: AugmentSettings = AugmentSettings()
    burn_in: BurnInSettings = BurnInSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    snapshot: SnapshotSettings = SnapshotSettings()
    log: LogSettings = LogSettings()
    eval: EvalSettings = EvalSettings()
