"""The Inception score and the kernel distance."""

import numpy as np
import torch
from torch import Tensor

from distgan.evaluation.metrics.comparison import Comparison
from distgan.evaluation.metrics.frechet import inner_products
from distgan.evaluation.options import DEFAULT_COUNT

# torch-fidelity's seed and generator: with them the same images in the same order give its very splits and subsets.
SHUFFLE_SEED = 2020
IS_SPLITS, ADM_SPLIT_SIZE = 10, 5000
KID_SUBSETS, KID_SUBSET_SIZE = 100, 1000


def inception(comparison: Comparison) -> dict[str, float | None]:
    features, extractors = comparison.generated.statistics.features, comparison.extractors
    assert extractors.inception and extractors.inception.classifier is not None
    if len(features) < DEFAULT_COUNT:
        comparison.notes.append(f"IS is biased downwards with fewer than the usual {DEFAULT_COUNT:,} samples.")
    splits = len(features) // ADM_SPLIT_SIZE if extractors.options.protocol == "adm" else IS_SPLITS
    mean, deviation = inception_score(features, extractors.inception.classifier, splits)
    return {"is": mean, "is_std": deviation}


def kid(comparison: Comparison) -> dict[str, float | None]:
    search = comparison.search
    mean, deviation = kernel_distance(search.generated, search.real, search.device)
    return {"kid": mean, "kid_std": deviation}


def inception_score(features: Tensor, classifier: Tensor, splits: int = IS_SPLITS) -> tuple[float, float | None]:
    """Mean and deviation over the splits. The logits take no bias, and the shuffle undoes any sorting by class."""
    count = len(features)
    order = torch.from_numpy(np.random.RandomState(SHUFFLE_SEED).permutation(count))
    splits = max(1, min(splits, count // 2))  # a split of one image always scores 1
    scores = []
    for split in range(splits):
        rows = features[order[split * count // splits : (split + 1) * count // splits]]
        p = inner_products(rows, classifier).double().softmax(1)
        scores.append(float((torch.special.entr(p.mean(0)).sum() - torch.special.entr(p).sum(1).mean()).exp()))
    return float(np.mean(scores)), float(np.std(scores)) if splits > 1 else None


def kernel_distance(generated: Tensor, real: Tensor, device: torch.device) -> tuple[float, float | None]:
    """Mean and deviation over random subsets of the unbiased squared MMD under the cubic kernel.

    There is no deviation where a subset takes over half of a set: the subsets are then nearly alike.
    """
    size = min(KID_SUBSET_SIZE, len(generated), len(real))
    random = np.random.RandomState(SHUFFLE_SEED)
    draws = [[random.choice(len(rows), size, replace=False) for rows in (generated, real)] for _ in range(KID_SUBSETS)]
    ours, theirs = torch.from_numpy(np.array(draws)).unbind(1)
    within = _subset_sums(generated, ours, generated, ours, device) + _subset_sums(real, theirs, real, theirs, device)
    within -= _self_kernel(generated)[ours].sum(1) + _self_kernel(real)[theirs].sum(1)
    across = _subset_sums(generated, ours, real, theirs, device)
    estimates = within / (size * (size - 1)) - 2 * across / size**2
    vary = 2 * size <= min(len(generated), len(real))
    return float(estimates.mean()), float(estimates.std(correction=0)) if vary else None


def _subset_sums(a: Tensor, a_subsets: Tensor, b: Tensor, b_subsets: Tensor, device: torch.device) -> Tensor:
    """The sum of the kernel over each pair of subsets."""

    def kernel(x: Tensor, y: Tensor) -> Tensor:
        return inner_products(x.to(device), y.to(device)).div_(x.shape[1]).add_(1).pow_(3)

    if len(a) * len(b) > a_subsets.numel() * b_subsets.shape[1] // 2:
        pairs = zip(a_subsets, b_subsets, strict=True)
        return torch.stack([kernel(a[rows], b[columns]).sum(1).cpu().double().sum() for rows, columns in pairs])
    # The subsets of small sets overlap so much that it is cheaper to take each pair of images once.
    in_a, in_b = (
        torch.zeros(len(subsets), len(rows), dtype=torch.float64).scatter_(1, subsets, 1)
        for rows, subsets in ((a, a_subsets), (b, b_subsets))
    )
    blocks = zip(a.split(KID_SUBSET_SIZE), in_a.split(KID_SUBSET_SIZE, dim=1), strict=True)
    return torch.stack([((chosen @ kernel(rows, b).cpu().double()) * in_b).sum(1) for rows, chosen in blocks]).sum(0)


def _self_kernel(rows: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(rows, dim=1).double() ** 2 / rows.shape[1] + 1) ** 3
