"""How much memory a step needs, from two real steps on a few samples and not by running out of it."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from distgan.config.batches import BatchPlan
from distgan.data.loading.prior import ConditionPrior
from distgan.models.build import blank_conditions
from distgan.runtime.allocations import Allocations
from distgan.runtime.ranks import Runtime
from distgan.training.game import Game, Labelled
from distgan.training.inputs import InputMaker
from distgan.training.step import Step

FEW = 2  # samples in the first trial step; the second has one more
MAX_ELEMENTS = 2**31 - 1  # cuDNN's fast kernels index with 32 bits
EAGER_MARGIN = 1.08  # for the allocator's rounding, and for copies inside kernels
COMPILED_MARGIN = 1.24  # the compiler also has its own order of work, and keeps buffers for reuse
BLAS_WORKSPACES = 2 * 33 * 2**20  # on each CUDA stream: one for the forward and one for the backward thread
SUM_SCRATCH, MOST_SUM_SCRATCH = 4, 132 * 2**20  # of an eager sum on CUDA: times its input, and at most


@dataclass(frozen=True)
class Timeline:
    """Bytes during each operation of a step: those in use, fixed and for each sample, and a sum's scratch for each."""

    fixed: np.ndarray
    per_sample: np.ndarray
    scratch: np.ndarray

    def peak(self, samples: int) -> int:
        return int((self.fixed + samples * self.per_sample + (samples * self.scratch).clip(max=MOST_SUM_SCRATCH)).max())


@dataclass(frozen=True)
class Footprint:
    eager: Timeline
    compiled: Timeline
    state: int
    """Bytes of the weights, their gradients, Adam's moments and the average."""
    gradient: int
    """Bytes of the larger network's gradient. A step of several passes adds that much for its float32 sums."""
    inputs: int
    """Bytes of one sample's images and noise."""
    on_cuda: bool
    elements: int
    """Of the largest map that a convolution sees, for each sample."""
    traffic: int
    """Bytes that each sample writes in the passes that could be compiled."""

    def peak(self, plan: BatchPlan, execution: str) -> int:
        copies = 2 if execution == "graph" else 1  # it has input buffers and a stream of its own
        steady = self.state + copies * (self.inputs * plan.local + BLAS_WORKSPACES * self.on_cuda)
        late = self.gradient * self.on_cuda  # on a busy host, autograd's thread is slow to let go of its last result
        timeline = self.eager if execution == "eager" else self.compiled
        return steady + late + timeline.peak(plan.micro) + self.gradient * (plan.passes > 1)

    def indexes(self, plan: BatchPlan) -> bool:
        return plan.micro * self.elements <= MAX_ELEMENTS


def measure_footprint(game: Game, plan: BatchPlan, precision: str, device: torch.device) -> Footprint:
    """Each tensor grows linearly with the batch, so two small batches tell its size at any. `game` stays as it is."""
    on_cuda = device.type == "cuda"
    with trial_copy(game, device) as game:
        few, _ = _Trial(game, plan, FEW, precision, device).run()
        trial = _Trial(game, plan, FEW + 1, precision, device)
        more, inputs = trial.run()
    before = {key: each.nbytes for key, each in few.recorded.items()}
    growth = {each: max(0, each.nbytes - before.get(key, 0)) for key, each in more.recorded.items()}

    def timeline(compiled: bool) -> Timeline:
        changes, scratch = np.zeros((more.clock + 2, 2)), np.zeros(more.clock + 2)
        for key, (start, end) in more.lifetimes(compiled).items():
            each = more.recorded[key]
            eager = not (compiled and each.compilable)
            size = np.array([each.nbytes - (FEW + 1) * growth[each], growth[each]])
            changes[[start, end + 1]] += np.outer([1, -1], size * (EAGER_MARGIN if eager else COMPILED_MARGIN))
            if on_cuda and eager and key[0] == "sum":
                scratch[start] = SUM_SCRATCH * sum(growth[source] for source in each.sources)
        fixed, per_sample = changes.cumsum(0).T
        return Timeline(fixed, per_sample, scratch)

    return Footprint(
        timeline(compiled=False),
        timeline(compiled=True),
        state=trial.average.nbytes + trial.g.nbytes + trial.d.nbytes,
        gradient=max(trial.g.flat.nbytes, trial.d.flat.nbytes),
        inputs=inputs // (FEW + 1),
        on_cuda=on_cuda,
        elements=max((each.convolved // (FEW + 1) for each, grows in growth.items() if grows), default=0),
        traffic=sum(grows for each, grows in growth.items() if each.compilable),
    )


@contextmanager
def trial_copy(game: Game, device: torch.device) -> Iterator[Game]:
    """For passes that leave no trace, and compile and tune nothing."""
    uncompiled = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    random = torch.random.fork_rng([device] * (device.type == "cuda"))
    with uncompiled, random, torch.backends.cudnn.flags(True, benchmark=False):
        yield _copy(game)


def _copy(game: Game) -> Game:
    """torch refuses to copy a tensor that has a history, such as the weight that `weight_norm` leaves."""
    values = (value for layer in game.discriminator.modules() for value in vars(layer).values())
    return copy.deepcopy(
        game, {id(value): value.detach() for value in values if torch.is_tensor(value) and value.grad_fn}
    )


class _Trial(Step):
    """One pass of blank samples, on this rank alone but for its BN groups."""

    def __init__(self, game: Game, plan: BatchPlan, samples: int, precision: str, device: torch.device) -> None:
        train = game.settings.train.model_copy(update={"batch_size": samples})
        plan = replace(plan, local=samples, micro=samples, bn_group=samples * plan.group_ranks)
        super().__init__(game, game.settings.model_copy(update={"train": train}), plan, precision, Runtime(device))
        self.allocations = Allocations()

    def run(self) -> tuple[Allocations, int]:
        """What the step allocates, and the bytes of its inputs."""
        generator, runtime, updates = self.game.generator, self.g.runtime, self.settings.train.d_steps
        spec, count = generator.spec, self.plan.local
        images = torch.zeros(updates, count, spec.size, spec.size, spec.channels, dtype=torch.uint8)
        conditions = blank_conditions(spec, count).to(runtime.device)
        maker = InputMaker(self.settings, spec, ConditionPrior(), generator.noise_shape(conditions), False, runtime)
        inputs = maker(0, images.to(runtime.device), conditions.expand(updates, *conditions.shape))
        with self.allocations, torch.autograd.set_multithreading_enabled(False):  # so that each trial frees alike
            self(inputs, penalise=True)
        return self.allocations, sum(leaf.nbytes for leaf in tree_leaves(inputs) if leaf is not None)

    def _penalty_pass(self, real: Labelled, fake: Labelled, draws: Tensor) -> None:
        self.allocations.compilable = False
        super()._penalty_pass(real, fake, draws)
        self.allocations.compilable = True
