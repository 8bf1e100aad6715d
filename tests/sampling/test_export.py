import json
import sys

import pytest
import torch

from distgan.cli import models as commands
from distgan.core.errors import UserError
from distgan.sampling.exporting import export_generator
from distgan.snapshots.snapshot import load_snapshot
from tests.helpers import REPOSITORY, run
from tests.snapshots.making import make_snapshot

MODELS = {
    "biggan": {"attention": (16,), "width": 4},
    "sngan": {"embedding": 0, "split_z": False, "spectral_norm": False, "size": 13, "channels": 1},
    "deep": {"architecture": "deep", "kind": "vector", "size": 8},
    "unconditional": {"kind": "none", "size": 8},
    "transformer": {"architecture": "transformer", "size": 7, "width": 8, "depth": 1},
    "r3gan": {"architecture": "r3gan", "size": 8, "depth": 1},
    "r3gan2": {"architecture": "r3gan2", "size": 8, "depth": 1},
    "superres": {"architecture": "superres", "kind": "image", "size": 32},
    "light_superres": {"architecture": "light_superres", "kind": "image", "size": 32},
}


def open_export(path):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    session = pytest.importorskip("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    assert json.loads(session.get_modelmeta().custom_metadata_map["distgan.json"])["step"] == 7
    return lambda z, labels: torch.from_numpy(session.run(["images"], {"z": z.numpy(), "labels": labels.numpy()})[0])


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("name", MODELS)
def test_an_export_gives_the_same_images_at_any_batch_size(tmp_path, name, suffix):
    if suffix == ".onnx":
        pytest.importorskip("onnxscript")
    snapshot = load_snapshot(make_snapshot(tmp_path / "model", **MODELS[name]))
    out = tmp_path / "out" / f"generator{suffix}"
    export_generator(str(snapshot.folder), out)
    exported = open_export(out)
    for batch in (1, 2, 7):
        labels = torch.rand(batch, 3, 5, 3 + batch) if "superres" in name else snapshot.prior.draw(batch, None)
        z = torch.randn(batch, *snapshot.generator.noise_shape(labels))
        torch.testing.assert_close(exported(z, labels), snapshot.generator(z, labels).clamp(-1, 1), atol=1e-4, rtol=0)
    assert list(out.parent.iterdir()) == [out]
    assert not any(str(folder).encode() in out.read_bytes() for folder in (REPOSITORY, tmp_path, sys.prefix))


def test_a_pt2_runs_without_distgan_and_holds_no_spectral_norm(model, tmp_path):
    commands.export(str(model), tmp_path / "g.pt2")
    script = (
        "import sys, torch; sys.modules['distgan'] = None; program = torch.export.load('g.pt2'); "
        "print(program.graph, program.module()(torch.ones(3, 12), torch.arange(3)).shape)"
    )
    output = run([sys.executable, "-c", script], cwd=tmp_path).stdout
    assert "[3, 3, 16, 16]" in output and "vector_norm" not in output and "avg_pool" not in output


def test_an_unknown_format_is_refused(model, tmp_path):
    with pytest.raises(UserError, match=r"\.onnx or \.pt2"):
        export_generator(str(model), tmp_path / "generator.pt")


def test_a_folder_gets_the_same_generator_without_real_rows(tmp_path):
    private = load_snapshot(make_snapshot(tmp_path / "private", kind="vector"))
    export_generator(str(private.folder), tmp_path / "public")
    stored = b"".join(path.read_bytes() for path in (tmp_path / "public").iterdir())
    assert not any(row.numpy().tobytes() in stored for row in private.prior.rows)
    z, labels = torch.randn(2, private.generator.z_dim), private.prior.rows[:2]
    assert torch.equal(load_snapshot(tmp_path / "public").generator(z, labels), private.generator(z, labels))
    with pytest.raises(UserError, match="not empty"):
        export_generator(str(private.folder), tmp_path / "public")
