"""How a global batch is dealt to ranks, passes and BN groups."""

from dataclasses import dataclass

from distgan.config.training import TrainSettings
from distgan.core.errors import UserError


@dataclass(frozen=True)
class BatchPlan:
    """Rank r holds the r-th run of `local` samples. BN groups are runs of the global batch, however it is dealt."""

    world_size: int
    local: int
    micro: int
    bn_group: int

    @property
    def passes(self) -> int:
        return self.local // self.micro

    @property
    def group_share(self) -> int:
        """Samples of one BN group that lie on one rank."""
        return min(self.bn_group, self.local)

    @property
    def group_ranks(self) -> int:
        return self.bn_group // self.group_share

    def micro_choices(self) -> list[int]:
        """The micro-batches that keep BN groups whole, largest first."""
        return [size for size in range(self.local, 0, -self.group_share) if self.local % size == 0]


def plan_batches(train: TrainSettings, world_size: int) -> BatchPlan:
    batch = train.batch_size
    if train.reuse_fakes and (train.g_batch_multiple > 1 or train.g_reals == "own"):
        raise UserError("With train.reuse_fakes, G has no batch of its own to enlarge or to draw. Set it to false.")
    group = min(train.bn_group or batch, batch)
    if batch % world_size:
        raise UserError(
            f"train.batch_size={batch} cannot be shared equally by {world_size} processes. Use a multiple of "
            f"{world_size}, such as {-(-batch // world_size) * world_size}, or another number of processes."
        )
    if batch % group:
        raise UserError(f"train.bn_group={group} does not divide train.batch_size={batch}. Change one of them.")
    local = batch // world_size
    if local % group and group % local:
        raise UserError(
            f"Each of {world_size} processes gets {local} samples, which is neither a multiple nor a divisor of "
            f"train.bn_group={group}. Change that, or the number of processes."
        )
    plan = BatchPlan(world_size, local, min(train.micro_batch or local, local), group)
    if plan.micro not in plan.micro_choices():
        raise UserError(
            f"train.micro_batch={plan.micro} would split a BN group of {group} or leave a rest of the {local} samples "
            f"of each process. Use one of {plan.micro_choices()}, or lower train.bn_group, which changes the recipe."
        )
    return plan
