"""A network's `torch.optim` optimisers and schedulers, and their state as tensors with names."""

import inspect
import io
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from distgan.config.plugins import resolve
from distgan.config.training import OptimSettings
from distgan.core.errors import UserError, notify
from distgan.training.moving_beta import MovingBeta2

OPTIMISERS = {name: each for name, each in vars(torch.optim).items() if Optimizer in getattr(each, "__mro__", ())[1:]}
_NOT_STATE = ("params", "lr", "initial_lr")  # the rates follow from the step


class Optimisers:
    """`side` is "g" or "d". A user's function gives an optimiser, or a list of optimisers and schedulers."""

    def __init__(self, side: str, settings: OptimSettings, parameters: dict[str, nn.Parameter]) -> None:
        self.key, name = f"optim.{side}_optimizer", getattr(settings, f"{side}_optimizer")
        self.names = {value: name for name, value in parameters.items()}
        make, rate = resolve(self.key, name, OPTIMISERS), getattr(settings, f"{side}_lr")
        if name in OPTIMISERS:
            made = _from_settings(make, list(self.names), rate, settings)
        else:
            made = make(list(self.names)) if callable(make) else make
        parts = list(made) if isinstance(made, list | tuple) else [made]
        self.schedulers = [part for part in parts if isinstance(part, LRScheduler)]
        owners = (part.optimizer if isinstance(part, LRScheduler) else part for part in parts)
        self.optimisers: list[Any] = list({id(each): each for each in owners}.values())
        self._check()
        if self.schedulers and (settings.warmup or settings.schedule != "constant"):
            notify(f"warning: {self.key} has a scheduler of its own, which replaces optim.schedule and optim.warmup.")
        # With β₁ = 0, Adam's first moment has no memory.
        self._forgotten = "exp_avg" if name in ("Adam", "AdamW") and not settings.betas[0] else None
        self._first = [dict(group, lr=rate if name in OPTIMISERS else float(group["lr"])) for group in self.groups]
        self._factor, self._scheduled = 1.0, 0
        self._has_betas = name in OPTIMISERS and "betas" in self.groups[0]
        self._moving: MovingBeta2 | None = None

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimiser in self.optimisers for group in optimiser.param_groups]

    @property
    def rate(self) -> float:
        return float(self.groups[0]["lr"]) if self.schedulers else self._first[0]["lr"] * self._factor

    @property
    def capturable(self) -> bool:
        """A CUDA graph would keep a rate that is a Python number, and whatever else a scheduler changes."""
        return not self.schedulers and all(torch.is_tensor(group["lr"]) for group in self.groups)

    def begin_step(self, step: int, factor: float) -> None:
        """Set the rates. On a resume a scheduler takes all the steps so far, so it needs no stored state."""
        if self.schedulers:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a step before the optimiser's
                for scheduler in self.schedulers * (step - self._scheduled):
                    scheduler.step()
            self._scheduled = step
        elif factor != self._factor:
            self._factor = factor
            for group, first in zip(self.groups, self._first, strict=True):
                if torch.is_tensor(group["lr"]):
                    group["lr"].fill_(first["lr"] * factor)
                else:
                    group["lr"] = first["lr"] * factor

    def set_beta2(self, beta2: float, last: float) -> None:
        """On its way to `last`. The optimiser of a user's function keeps its own."""
        if not self._has_betas:
            return
        (group,), (first,) = self.groups, self._first
        if group.get("fused"):
            self._moving = self._moving or MovingBeta2(last, group["params"][0])
            self._moving.set(beta2)
        group["betas"] = first["betas"] = (group["betas"][0], last if self._moving else beta2)

    def step(self, overflow: Tensor | None) -> None:
        """A fused optimiser skips an overflow on the device. For another it has to be read back."""
        for optimiser in self.optimisers:
            if overflow is not None and getattr(optimiser, "_step_supports_amp_scaling", False):
                optimiser.found_inf = overflow.float()
            elif overflow:
                continue
            with self._moving.applied(optimiser, overflow) if self._moving else nullcontext():
                optimiser.step()

    def state(self) -> dict[str, Tensor]:
        """As `Adam.exp_avg.conv1.weight`. What is no tensor lies serialised under `Adam.rest`."""
        tensors, firsts = {}, iter(self._first)
        for label, optimiser in self._labelled():
            rest: dict[Any, Any] = {}
            for parameter, held in optimiser.state.items():
                for kind, value in held.items():
                    if not torch.is_tensor(value):
                        rest[kind, self.names[parameter]] = value
                    elif kind != self._forgotten:
                        tensors[f"{label}.{kind}.{self.names[parameter]}"] = value
            # Some optimisers count or adapt in their groups. The rest there is the user's, and may be new on a resume.
            for index, (group, first) in enumerate(zip(optimiser.param_groups, firsts, strict=False)):
                changed = (kind for kind in group if kind not in _NOT_STATE and group[kind] is not first.get(kind))
                rest |= {(kind, index): group[kind] for kind in changed}
            if rest:
                tensors[f"{label}.rest"] = self._serialised(rest)
        return tensors

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        """An optimiser of another class than the stored one starts afresh, as does a parameter that was frozen."""
        parameters = {name: value for value, name in self.names.items()}
        for label, optimiser in self._labelled():
            stored: dict[Any, Any] = {
                tuple(key.split(".", 2)[1:]): value for key, value in tensors.items() if key.startswith(f"{label}.")
            }
            if ("rest",) in stored:
                stored |= torch.load(io.BytesIO(stored.pop(("rest",)).numpy()), map_location="cpu", weights_only=True)
            for (kind, owner), value in stored.items():
                if owner in parameters:
                    optimiser.state[parameters[owner]][kind] = _like(parameters[owner], value)
            groups = list(optimiser.param_groups)
            optimiser.load_state_dict(optimiser.state_dict())  # which puts each tensor on the device that it needs
            optimiser.param_groups = groups
            for (kind, owner), value in stored.items():
                if isinstance(owner, int) and owner < len(groups):
                    groups[owner][kind] = value

    def _labelled(self) -> Iterator[tuple[str, Any]]:
        return ((f"{type(each).__name__}{index or ''}", each) for index, each in enumerate(self.optimisers))

    def _serialised(self, values: dict[Any, Any]) -> Tensor:
        torch.save(values, buffer := io.BytesIO())
        try:
            torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(f"The state of {self.key} cannot be saved. It may hold tensors and plain values.") from None
        return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)

    def _check(self) -> None:
        if not self.optimisers or not all(isinstance(each, Optimizer) for each in self.optimisers):
            raise UserError(f"{self.key} must give a torch optimiser, or a list of optimisers and their LRSchedulers.")
        for part in (*self.optimisers, *self.schedulers):
            if isinstance(part, torch.optim.LBFGS | ReduceLROnPlateau):
                raise UserError(f"{self.key}: {type(part).__name__} needs a loss that falls, which a GAN's does not.")
        if any(value.requires_grad and value not in self.names for group in self.groups for value in group["params"]):
            raise UserError(f"{self.key} has parameters that are not its network's. Use those that the function gets.")


def _from_settings(kind: type[Optimizer], parameters: list[Any], rate: float, settings: OptimSettings) -> Optimizer:
    options: dict[str, Any] = {"lr": rate, "weight_decay": settings.weight_decay}
    accepted = inspect.signature(kind).parameters
    if "betas" in accepted:
        options |= {"betas": settings.betas, "eps": settings.eps}
    fused = issubclass(kind, torch.optim.Adam)
    if fused:
        device = parameters[0].device
        options |= {"lr": torch.full((), rate, device=device), "fused": True, "capturable": device.type == "cuda"}
    try:
        optimiser: Any = kind(parameters, **{key: value for key, value in options.items() if key in accepted})
    except ValueError as error:
        raise UserError(
            f"torch's {kind.__name__} cannot train this network: {error}. Name a function of your own."
        ) from None
    if fused:  # a skipped step makes the moments now, so that the plans for memory and disk count them
        optimiser.found_inf = torch.ones((), dtype=torch.float32, device=device)
        optimiser.step()
        del optimiser.found_inf
    return optimiser


def _like(parameter: Tensor, value: Any) -> Any:
    """Fused kernels take the state to be laid out as its parameter is."""
    if torch.is_tensor(value) and value.shape == parameter.shape and value.ndim > 1:
        return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False).copy_(value)
    return value.clone() if torch.is_tensor(value) else value
