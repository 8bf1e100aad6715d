"""What the page says, read without a browser."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from safetensors.torch import load_file, save_file

from distgan.core.errors import UserError
from distgan.core.files import remove
from distgan.report import charts, pictures
from distgan.report.page import write_report
from distgan.runs.folder import RunFolder
from tests.helpers import distgan
from tests.report.runs import make_run
from tests.snapshots.making import arrays


def readings(page, title):
    figure = next(part for part in page.split("<figure") if f'aria-label="{title}"' in part)
    return [
        [tuple(map(float, pair.split(","))) for pair in line.split()] for line in re.findall('readings="(.*?)"', figure)
    ]


def pixels(uri):
    return np.array(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))))


def test_fid_against_steps_and_hours(tmp_path):
    page = write_report([make_run(tmp_path / "a")]).read_text()
    assert readings(page, "FID against steps") == [[(50, 240), (100, 60), (150, 26.67), (200, 15)]]
    assert readings(page, "FID against hours")[0][-1] == pytest.approx((100 / 3600, 15))
    assert "15.00 at step 200" in page and "protocol clean, 5,000 samples" in page


def test_a_class_is_shown_beside_its_own_samples(tmp_path):
    run = make_run(tmp_path / "a")
    rows = re.findall(r'alt="Samples of (\w+)" src="(.*?)"', write_report([run]).read_text())
    assert [name for name, _ in rows] == ["owl", "fox", "dog", "cat"]
    assert np.array_equal(pixels(rows[1][1]), np.hstack(list(arrays(run, tmp_path, classes=["fox"], count=6)[0])))


def test_a_run_that_is_being_written(tmp_path):
    run = make_run(tmp_path / "a")
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 201, "d_loss": NaN, "g_loss": null, "note": "x", "fid": 14, "best_step": 201}\n{"step": 2')
    (run / "samples/201.png").touch()
    (run / "eval/202.json").write_text("{")
    remove(run / "snapshots")
    distgan("report", run)
    page = (run / "report.html").read_text()
    assert readings(page, "Discriminator loss")[0][-1][0] == 200 and readings(page, "FID against steps")[1] == [
        (201, 14)
    ]
    assert "no snapshot" in page and page.count("data-step") == 4


@pytest.mark.parametrize("log", ["", '{"step": 1, "d_loss": 0, "g_loss": -2e30, "data_wait": 0}\n'])
def test_a_run_that_has_only_begun(tmp_path, log):
    (tmp_path / "metrics.jsonl").write_text(log)
    page = write_report([tmp_path]).read_text()
    assert "No FID yet" in page and ("Nothing is logged" in page) == (not log) and "nan" not in page.split("<script")[0]


def test_several_runs_are_overlaid_with_the_settings_that_differ(tmp_path):
    first = make_run(tmp_path / "x/run", overrides=["data.path=https://ada:secret@host/a.tar?token=secret"])
    second = make_run(tmp_path / "y/run", overrides=["optim.g_lr=0.5"], protocol="legacy_pytorch")
    (first / "status.json").write_text(json.dumps({"reason": "OSError('https://host/a.tar?secret')"}))
    assert write_report([first, second, first]) == first / "report.html"
    page = (first / "report.html").read_text()
    assert len(readings(page, "FID against steps")) == len(readings(page, "Generator loss")) == 2
    differences = page.split('id="differences"')[1].split("</section>")[0]
    assert re.findall(r"<tr><td>(.*?)</td>", differences) == ["data.path", "optim.g_lr"]
    assert "x/run" in differences and "secret" not in page and "measured in different ways" in page


@pytest.mark.parametrize(
    "change", [{"truncation": 0.5}, {"reference_fingerprint": "other"}, {"count": 10}, {"seed": 1}]
)
def test_scores_that_do_not_compare_never_share_a_line(tmp_path, change):
    path = make_run(tmp_path / "a") / "eval/200.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert [len(line) for line in readings(write_report([tmp_path / "a"]).read_text(), "FID against steps")] == [3, 1]


def test_a_spike_survives_thinning():
    values = np.sin(np.arange(1e6) / 1e5)
    values[333_333] = 2
    drawn = charts.chart("", "", [charts.Series("", 0, np.arange(1e6), values)])
    band = np.array([point.split(",") for point in drawn["lines"][0]["band"].split()], dtype=float)
    x, y = band[band[:, 1].argmin()]
    assert len(band) < 1000 and abs(x - (charts.LEFT + charts.BUCKETS / 3)) < 1.5
    assert y == {label: place for place, label in drawn["y"]}["2"]


def test_grids_are_thinned_to_the_budget_with_both_ends(tmp_path):
    (tmp_path / "samples").mkdir()
    for step in range(1, 301):
        Image.new("RGB", (8, 8)).save(tmp_path / "samples" / f"{step}.png")
    for budget, most in ((10**9, 100), (2000, 20)):
        steps = [step for step, _ in pictures.sample_grids(RunFolder(tmp_path).grids(), budget)]
        assert (steps[0], steps[-1]) == (1, 300) and most / 2 < len(steps) <= most


@pytest.mark.parametrize("names", [["run.seed-0", "run.seed-1"], ["variant-0/seed-0", "variant-1/seed-0"]])
def test_a_folder_of_runs_stands_for_them(tmp_path, names):
    with pytest.raises(UserError, match="holds no run"):
        write_report([tmp_path])
    for name in names:
        make_run(tmp_path / name)
    assert write_report([tmp_path]) == tmp_path / "report.html"
    page = (tmp_path / "report.html").read_text()
    assert len(readings(page, "FID against steps")) == 2 and all(name in page for name in names)


@pytest.mark.parametrize(("kind", "safe"), [("image", 0), ("vector", 1), ("multilabel", 1), ("class", 4)])
def test_real_images_and_labels_are_embedded_only_on_request(tmp_path, kind, safe):
    run = make_run(tmp_path / "a", overrides=["generator.architecture=superres"] * (kind == "image"))
    (run / "attempts.jsonl").write_text(json.dumps({"data": {"condition": kind}}))
    remove(run / "snapshots")
    marks = PngImagePlugin.PngInfo()
    marks.add_text("captions", "synthetic")
    Image.new("RGB", (8, 8)).save(run / "samples/200.png", pnginfo=marks)
    Image.new("RGB", (8, 8)).save(run / "eval/200-memorisation.png")
    page = write_report([run]).read_text()
    assert page.count("data:image/") == safe and ("--real-images" in page) == (safe < 4)
    assert write_report([run], real_images=True).read_text().count("data:image/") == 5


def test_terms_and_metrics_of_any_name_are_charted(tmp_path):
    lines = [{"step": step, "drift <b>": step / 2, "diversity": -step} for step in (1, 2)]
    lines[1] |= {"sharpness": 7.0, "is_std": 0.1, "best_step": 2, "scoring": 5}
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (tmp_path / "eval").mkdir()
    result = {"sharpness": 7.0, "is_std": 0.1, "metrics": ["sharpness"], "user_metrics": {"sharpness": {}}}
    (tmp_path / "eval/2.json").write_text(json.dumps(result))
    page = write_report([tmp_path]).read_text()
    assert {title: readings(page, title) for title in re.findall('role="img" aria-label="(.*?)"', page)} == {
        "sharpness against steps": [[(2, 7)]],
        "drift &lt;b&gt;": [[(1, 0.5), (2, 1)]],
        "diversity": [[(1, -1), (2, -2)]],
    }


@pytest.mark.parametrize(("trusted", "cause"), [(False, "DISTGAN_PLUGINS"), (True, "no GPU here")])
def test_a_generator_that_cannot_be_loaded_costs_only_its_samples(tmp_path, monkeypatch, trusted, cause):
    config = make_run(tmp_path / "a") / "snapshots/200/config.json"
    config.write_text(config.read_text().replace('"resnet"', '"fragile.py:G"'))
    (tmp_path / "fragile.py").write_text("raise SystemError('no GPU here')")
    monkeypatch.setenv("DISTGAN_PLUGINS", f"{tmp_path}/fragile.py:G" * trusted)
    snapshot = config.parent / "generator.safetensors"
    save_file(load_file(snapshot), snapshot)  # without the checksum of the config as it was
    page = write_report([tmp_path / "a"]).read_text()
    assert cause in page and page.count('class="name"') == 4 and readings(page, "FID against steps")
