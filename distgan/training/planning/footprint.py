"""How much memory a step needs, from two real steps on a few samples and not by running out of it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from distgan.conditions import kind_of
from distgan.config.batches import BatchPlan
from distgan.data.loading.prior import ConditionPrior
from distgan.data.loading.stream import blank_images
from distgan.models.plain import plain_modules
from distgan.objectives.objective import Objective
from distgan.runtime.ranks import Runtime
from distgan.training.inputs import InputMaker, blank_pixels
from distgan.training.planning.allocations import Allocations
from distgan.training.planning.trials import ROUND, trial_copy
from distgan.training.step import Step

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
    """Bytes that each sample writes."""

    def peak(self, plan: BatchPlan, execution: str) -> int:
        copies = 2 if execution == "graph" else 1  # it has input buffers and a stream of its own
        steady = self.state + copies * (self.inputs * plan.local + BLAS_WORKSPACES * self.on_cuda)
        late = self.gradient * self.on_cuda  # on a busy host, autograd's thread is slow to let go of its last result
        timeline = self.eager if execution == "eager" else self.compiled
        return steady + late + timeline.peak(plan.micro) + self.gradient * (plan.passes > 1)

    def indexes(self, plan: BatchPlan) -> bool:
        return plan.micro * self.elements <= MAX_ELEMENTS


def measure_footprint(objective: Objective, plan: BatchPlan, runtime: Runtime) -> Footprint:
    """Each tensor grows linearly with the batch, so two small batches tell its size at any. Own terms are left out."""
    on_cuda = runtime.device.type == "cuda"
    first, second = (ROUND, 2 * ROUND) if plain_modules(objective.generator, objective.discriminator) else (2, 3)
    with trial_copy(objective, runtime.device) as objective:
        few, _ = _Trial(objective, plan, first, runtime).run()
        trial = _Trial(objective, plan, second, runtime)
        more, inputs = trial.run()
    before = {key: each.nbytes for key, each in few.recorded.items()}
    growth = {each: max(0, each.nbytes - before.get(key, 0)) // (second - first) for key, each in more.recorded.items()}

    def timeline(compiled: bool) -> Timeline:
        changes, scratch = np.zeros((more.clock + 2, 2)), np.zeros(more.clock + 2)
        for key, (start, end) in more.lifetimes(compiled).items():
            each = more.recorded[key]
            size = np.array([each.nbytes - second * growth[each], growth[each]])
            changes[[start, end + 1]] += np.outer([1, -1], size * (COMPILED_MARGIN if compiled else EAGER_MARGIN))
            if on_cuda and not compiled and key[0] == "sum":
                scratch[start] = SUM_SCRATCH * sum(growth[source] for source in each.sources)
        fixed, per_sample = changes.cumsum(0).T
        return Timeline(fixed, per_sample, scratch)

    of_terms = sum(value.nbytes for term in objective.terms.values() for value in term.parameters())
    return Footprint(
        timeline(compiled=False),
        timeline(compiled=True),
        state=trial.averages.nbytes + trial.g.nbytes + trial.d.nbytes + of_terms,
        gradient=max(trial.g.flat.nbytes, trial.d.flat.nbytes),
        inputs=inputs // second,
        on_cuda=on_cuda,
        elements=max((each.convolved // second for each, grows in growth.items() if grows), default=0),
        traffic=sum(growth.values()),
    )


class _Trial(Step):
    """One pass of blank samples with every term, on this rank alone but for its BN groups."""

    def __init__(self, objective: Objective, plan: BatchPlan, samples: int, runtime: Runtime) -> None:
        plan = replace(plan, local=samples, micro=samples, bn_group=samples * plan.group_ranks)
        self.runtime, self.allocations = replace(runtime, rank=0, world_size=1), Allocations()
        super().__init__(objective, plan, self.runtime)

    def run(self) -> tuple[Allocations, int]:
        """What the step allocates, and the bytes of its inputs."""
        generator, device, updates = self.objective.generator, self.runtime.device, self.train.real_batches
        spec, count = generator.spec, self.plan.local
        settings = self.objective.settings.model_copy(
            update={"train": self.train.model_copy(update={"batch_size": count})}
        )
        images = blank_images(spec, updates, count)
        conditions = kind_of(spec.condition).blank(spec, count).to(device)
        maker = InputMaker(settings, spec, ConditionPrior(), generator.noise_shape(conditions), False, self.runtime)
        pixels = blank_pixels(settings, spec, device, updates, count)
        inputs = maker(0, images.to(device), conditions.expand(updates, *conditions.shape), pixels)
        with self.allocations, torch.autograd.set_multithreading_enabled(False):  # so that each trial frees alike
            self(inputs, 0)
        return self.allocations, sum(leaf.nbytes for leaf in tree_leaves(inputs) if leaf is not None)
