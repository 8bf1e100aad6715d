"""A generator as a file that runs without distgan, or as a snapshot to publish."""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from distgan.conditions import kind_of
from distgan.core.errors import UserError, first_line
from distgan.core.files import atomic, check_output_file
from distgan.models.spectral import weighted_layers
from distgan.snapshots.snapshot import Snapshot, check_new_folder, load_snapshot, save_snapshot
from distgan.snapshots.truncation import check_picked, picked_truncation


def export_generator(model: str, out: Path, truncation: float | None = None) -> str:
    """Write `out`, and say how to call it."""
    suffix = out.suffix.lower()
    if not suffix:
        return _export_snapshot(model, out, truncation)
    check_output_file(out, "OUT", (".onnx", ".pt2"))
    if suffix == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise UserError("ONNX export needs an extra. Run: pip install 'distgan[onnx]'")
    snapshot = _load(model, truncation)
    inputs, free = _example_inputs(snapshot)
    for layer in weighted_layers(snapshot.generator):
        _keep_only_the_kernel(layer)
    for value in snapshot.generator.parameters():  # a decoder's lie channels-last, which the formats do not keep
        value.data = value.data.contiguous()
    snapshot.generator.register_forward_hook(lambda _, __, images: images.clamp(-1, 1))  # not every family has a tanh
    picked = picked_truncation(snapshot.generator)
    facts = {"step": snapshot.step, "data": snapshot.spec.model_dump(mode="json")}
    description = json.dumps(facts if picked is None else facts | {"truncation": picked})
    with _quiet(), atomic(out) as partial:
        program = _traced(snapshot.generator, inputs, free)
        if suffix == ".pt2":
            stream = io.BytesIO()  # torch aborts the process when a write to a file fails
            torch.export.save(program, stream, extra_files={"distgan.json": description})
            partial.write_bytes(stream.getbuffer())
        else:
            _save_onnx(program, free, description, partial)
    z, labels = (", ".join(["N", *map(str, part.shape[1:])]) for part in inputs)
    if kind_of(snapshot.spec.condition).spatial:
        return f"Wrote {out}: z and labels (the small images) -> images in [-1, 1]"
    side, kind = snapshot.spec.size, str(inputs[1].dtype).removeprefix("torch.")
    call = f"z ({z}), labels ({labels}) {kind} -> images (N, {snapshot.spec.channels}, {side}, {side})"
    return f"Wrote {out}: {call}" + ("" if picked is None else f". Draw z as {picked:g} times a normal cut off at ±2.")


def _load(model: str, truncation: float | None, decoded: bool = True) -> Snapshot:
    snapshot = load_snapshot(model, truncation=truncation, decoded=decoded)
    check_picked(snapshot.generator, truncation)
    return snapshot


def _export_snapshot(model: str, out: Path, truncation: float | None) -> str:
    """The generator alone, with checksums and without real rows, whichever release or setting stored those."""
    check_new_folder(out)
    snapshot = _load(model, truncation, decoded=False)
    prior = kind_of(snapshot.spec.condition).publishable(snapshot.prior)
    parts = (snapshot.generator, snapshot.settings, snapshot.spec, prior, snapshot.step)
    save_snapshot(
        out.resolve(), *parts, origin=snapshot.origin, truncations=snapshot.truncations, teachers=snapshot.teachers
    )
    return f"Wrote {out}: a snapshot of the generator that holds no training image's labels"


def _example_inputs(snapshot: Snapshot) -> tuple[tuple[torch.Tensor, torch.Tensor], tuple[Any, ...]]:
    spec, free = snapshot.spec, {0: Dim("batch")}
    kind = kind_of(spec.condition)
    labels = kind.blank(spec, 2)
    if kind.spatial:
        labels = labels.new_zeros(2, spec.channels, 12, 20)  # equal sides would be tied to each other
        free |= {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    return (torch.zeros(2, *snapshot.generator.noise_shape(labels)), labels), (free, free)


def _keep_only_the_kernel(layer: Any) -> None:
    """A frozen layer computes with its normalised, folded kernel, and reads only the raw weight's dtype."""
    layer.register_buffer("prepared", layer.prepared.clone(memory_format=torch.contiguous_format))
    layer.weight = torch.nn.Parameter(layer.weight.new_zeros(1), requires_grad=False)
    layer.u = None


def _traced(generator: torch.nn.Module, inputs: tuple[torch.Tensor, ...], free: tuple[Any, ...]) -> ExportedProgram:
    # Only the strict tracer keeps the batch free through `len(z)`, and only the other runs any Python.
    for strict in (False, True):
        try:
            program = torch.export.export(generator, inputs, dynamic_shapes=free, strict=strict)
        except Exception as error:  # a user's module may raise anything
            cause = first_line(error)
            continue
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names the source files, and an exported model gets published
        return program
    raise UserError(f"torch.export cannot trace this generator ({cause}). Export it to a folder instead.")


def _save_onnx(program: ExportedProgram, free: tuple[Any, ...], description: str, path: Path) -> None:
    names: dict[str, Any] = {"input_names": ["z", "labels"], "output_names": ["images"]}
    exported = torch.onnx.export(program, dynamic_shapes=free, dynamo=True, opset_version=18, verbose=False, **names)
    assert exported
    for node in exported.model.graph:
        node.metadata_props.clear()
    exported.model.metadata_props["distgan.json"] = description
    path.write_bytes(exported.model_proto.SerializeToString())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn about their own internals."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
