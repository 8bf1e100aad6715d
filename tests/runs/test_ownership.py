"""A run deletes only what it wrote, keeps its settings, and is never started over."""

import json
import shutil
import signal

import pytest
from PIL import Image

from distgan.bench.reuse import objections
from distgan.config.loading import load_settings
from distgan.config.plugin_code import code_digest
from distgan.core.errors import UserError
from distgan.core.files import remove
from distgan.evaluation import monitor
from distgan.report.page import write_report
from distgan.runs.folder import RunFolder
from distgan.runs.scores import best_scored_steps
from distgan.sampling.writers import check_npz_is_replaceable
from tests.cluster.runs import assert_same_outcome, at_step, contents, lines, signal_at, status, steps_in
from tests.cluster.warm import Command, fail, succeed

LEAN = ["checkpoint.keep=1", "checkpoint.milestones=0", "snapshot.keep=1", "snapshot.milestones=0"]


def put(run, *names):
    for name in names:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text(name)
    return {run / name: name.encode() for name in names}


def test_the_user_s_files_outlive_a_start_a_resume_and_a_rollback(train, run):
    theirs = put(run, "checkpoints/100.pt", "snapshots/2024.jpg")
    assert Command(*train(*LEAN), prelude=signal_at(7, "SIGKILL")).wait() == -signal.SIGKILL
    theirs |= put(run, "samples/50000.npz", "samples/50000.png", "snapshots/2023/a.jpg", "eval/9.csv", "logs/ranks/x")
    theirs |= put(run, "checkpoints/3/notes.txt", "samples/.partial-0123abcd-set.npz")
    succeed(*train())
    assert status(run)["state"] == "finished" and theirs.items() <= contents(run).items()
    succeed("rollback", run, 12)
    assert theirs.items() <= contents(run).items()


def test_what_the_user_has_edited_or_put_in_the_way_is_kept(train, run):
    succeed(*train(*LEAN), prelude=signal_at(5, "SIGTERM"))
    put(run, "snapshots/5/README.md", "checkpoints/5/notes.txt", "samples/6.png", "snapshots/12/a.jpg")
    assert "keeps that as 6.kept-1.png" in succeed(*train())
    assert steps_in(run / "snapshots") == steps_in(run / "checkpoints") == [5, 12]
    assert (run / "samples/6.kept-1.png").read_text() == "samples/6.png"
    assert (run / "snapshots/12.kept-1/a.jpg").read_text() == "snapshots/12/a.jpg"


def test_a_config_that_the_user_wrote_in_the_folder_is_kept(train, run):
    run.mkdir()
    _, _, *overrides = train("train.steps=1")
    (run / "config.yaml").write_text(
        written := "# why\nextends: tiny\n" + "".join(f"{word}\n" for word in as_yaml(overrides))
    )
    assert "config.kept-1.yaml" in succeed("train", run / "config.yaml")
    succeed("train", run / "config.yaml", "train.steps=2")
    assert [path.read_text() for path in run.glob("*.kept-*")] == [written]


def as_yaml(overrides):
    values = dict(word.split("=") for word in overrides)
    return [f"{key}: {f'[{value}]' if ',' in value else value}" for key, value in values.items()]


def test_a_resume_keeps_every_setting_that_it_is_not_given_again(train, run):
    succeed(*train("checkpoint.every=1", "checkpoint.keep=100", "train.steps=11"))
    first = load_settings(run / "config.yaml", ["train.steps=12"])
    assert "checkpoint.keep" in succeed("train", "tiny", f"run.dir={run}", "train.steps=12")
    assert steps_in(run / "checkpoints") == list(range(1, 13)) and load_settings(run / "config.yaml") == first
    assert "generator.width: 4 before, 32 now" in fail("train", "small-data", f"run.dir={run}")


@pytest.mark.parametrize(
    "left",
    [
        "config.yaml attempts.jsonl metrics.jsonl snapshots samples",
        "config.yaml attempts.jsonl snapshots",
        "config.yaml attempts.jsonl metrics.jsonl",
        "config.yaml attempts.jsonl samples",
        "config.yaml attempts.jsonl status.json",
        "config.yaml status.json",
        "config.yaml written.jsonl samples",
    ],
)
def test_any_trace_of_training_keeps_a_run_from_starting_over(left, train, run, left_alone):
    shutil.copytree(left_alone, run)
    for name in {path.name for path in run.iterdir()} - set(left.split()):
        remove(run / name)
    before = contents(run)
    assert "another run.dir" in fail(*train())
    assert contents(run) == before


def test_a_run_that_died_before_its_first_checkpoint_starts_again_and_keeps_its_snapshots(train, run):
    words = train("checkpoint.every=0")
    assert Command(*words, prelude=signal_at(7, "SIGKILL")).wait() == -signal.SIGKILL
    succeed(*words)
    assert steps_in(run / "abandoned/1/snapshots") == [6] and [line["step"] for line in lines(run)] == [3, 6, 9, 12]


def store_result(run, step, reference="a", **scores):
    path = run / "eval" / f"{step}.json"
    earlier = [json.loads(path.read_text())] if path.exists() else []
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        json.dumps({"asked": list(scores), "reference_fingerprint": reference, "earlier": earlier} | scores)
    )


def test_the_best_snapshot_by_each_later_score_stays(train, run):
    succeed(*train("snapshot.every=1", "train.steps=5", "snapshot.keep=5", "snapshot.milestones=0"))
    for step, fid in ((1, 9.0), (2, 7.0), (3, 8.0)):
        store_result(run, step, fid=fid)
    store_result(run, 2, recall=0.1)
    store_result(run, 3, recall=0.4)
    store_result(run, 4, reference="b", fid=600.0)
    assert best_scored_steps(RunFolder(run)) == {2, 3, 4}
    succeed(*train("snapshot.keep=1"))
    assert steps_in(run / "snapshots") == [2, 3, 4, 12]


def scoring(action="pass"):
    """An evaluator whose reference, and with it the level of all scores, is in the environment."""
    return f"""
import json, os, signal, time, distgan.evaluation.monitor as module
class Scores:
    def __init__(self, settings, runtime): self.rank = runtime.rank
    def is_better(self, new, old): return new["fid"] < old["fid"]
    def __call__(self, snapshot):
        {action}
        level = os.environ.get("LEVEL", "0")
        (results := snapshot.parents[1] / "eval").mkdir(exist_ok=True)
        (results / f"{{snapshot.name}}.json").write_text(json.dumps({{"reference_fingerprint": level}}))
        return {{"fid": float(level) + int(snapshot.name)}}
module.Monitor = Scores
"""


def test_other_images_at_the_reference_s_path_do_not_beat_the_best(train, run):
    words = train("eval.every=2", "eval.reference=ref", *LEAN)
    succeed(*words, "train.steps=4", prelude=scoring(), env={"LEVEL": 600})
    succeed(*words, prelude=scoring(), env={"LEVEL": 1})
    assert steps_in(run / "snapshots") == [2, 6, 12]


@pytest.mark.parametrize("ranks, wait", [(1, 1000), (2, 0.1)])
def test_a_signal_during_a_score_costs_no_further_step(ranks, wait, train, run):
    interrupt = f"self.rank == {ranks - 1} and (os.kill(os.getpid(), signal.SIGINT), time.sleep({wait}))"
    assert "step 2: scoring" in succeed(*train("eval.every=2"), ranks=ranks, prelude=scoring(interrupt))
    assert (status(run)["state"], status(run)["step"], steps_in(run / "checkpoints")) == ("preempted", 2, [2])
    succeed(*train("train.steps=4"), prelude=scoring())
    assert [line["step"] for line in lines(run) if "fid" in line] == [2, 4]


def test_a_signal_that_also_ends_the_compiler_is_a_clean_stop(train, run, left_alone):
    killed_compiler = """
import subprocess, distgan.training.planning.choices as choices, distgan.training.trainer as trainer
def compile_and_be_killed(*_): subprocess.run(["sh", "-c", "kill -INT 0; sleep 9"], check=True)
choices.compiler_problem = lambda device: None
trainer.compile_step = lambda step, *_: setattr(step.objective, "d_loss", compile_and_be_killed)
"""
    output = succeed(*train("run.execution=compiled"), prelude=killed_compiler)
    assert "Compiling" in output and "Traceback" not in output
    assert (status(run)["state"], status(run)["reason"]) == ("preempted", "SIGINT")
    succeed(*train())
    assert_same_outcome(run, left_alone)


def test_a_pause_is_no_hang_when_the_watchdog_is_off(train, run):
    succeed(*train("run.hang_minutes=0", "train.steps=5"), prelude=at_step(4, "time.sleep(0.3)"))
    assert status(run)["state"] == "finished"


LOSS = """
from distgan.objectives.adversarial import AdversarialLoss
from .helper import TARGET

def error(x): return x.square().mean()

class Mine(AdversarialLoss):
    def discriminator(self, real, fake): return error(real - 1) + error(fake)
    def generator(self, fake, real): return error(fake - 1)

class Other: pass
"""


@pytest.mark.parametrize(
    "file, old, new, counts",
    [
        ("mine.py", "real - 1", "real - 2", True),
        ("mine.py", "x.square()", "x.abs()", True),
        ("helper.py", "1", "2", True),
        ("mine.py", "class Mine", "# a remark\n\nclass Mine", False),
        ("mine.py", "Other: pass", "Other: size = 2", False),
    ],
)
@pytest.mark.parametrize("name", ["lab/mine.py:Mine", "lab.mine:Mine"])
def test_the_digest_follows_all_code_that_a_plug_in_uses(name, file, old, new, counts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lab").mkdir()
    texts = {"__init__.py": "", "mine.py": LOSS, "helper.py": "TARGET = 1"}
    for each, text in texts.items():
        (tmp_path / "lab" / each).write_text(text)
    before = code_digest(name)
    (tmp_path / "lab" / file).write_text(texts[file].replace(old, new))
    assert before and (code_digest(name) != before) == counts


def test_an_edited_plug_in_goes_on_only_after_a_rollback(train, run, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(LOSS.replace("from .helper import TARGET", ""))
    succeed(*train(f"loss.adversarial={plugin}:Mine", "train.steps=2"))
    plugin.write_text(plugin.read_text().replace("real - 1", "real - 2"))
    assert "mine.py:Mine, or what it imports, has been edited" in fail(*train())
    succeed("rollback", run, 2)
    succeed(*train("train.steps=3"))
    assert status(run)["step"] == 3


def test_the_digest_leaves_out_libraries_that_are_installed_in_the_project(tmp_path, monkeypatch):
    libraries = tmp_path / ".venv/lib/site-packages"
    put(libraries, "library/__init__.py", "addon/__init__.py", "addon/helper.py")
    (libraries / "addon/__init__.py").write_text("import library\nfrom . import helper")
    (tmp_path / "mine.py").write_text("import library")
    monkeypatch.syspath_prepend(libraries)
    names = (f"{tmp_path}/mine.py:Mine", "addon:Mine")
    before = list(map(code_digest, names))
    (libraries / "library/__init__.py").write_text("version = 2")
    assert list(map(code_digest, names)) == before
    (libraries / "addon/helper.py").write_text("version = 2")
    assert code_digest("addon:Mine") != before[1]


def test_a_plug_in_that_extends_the_path_resumes_until_its_helper_is_edited(train, tmp_path):
    (tmp_path / "lib").mkdir()
    (helper := tmp_path / "lib/helper.py").write_text("TARGET = 1")
    start = 'import os, sys\nsys.path.append(os.path.join(os.path.dirname(__file__), "lib"))'
    (tmp_path / "mine.py").write_text(start + LOSS.replace(".helper", "helper"))
    succeed(*train(f"loss.adversarial={tmp_path}/mine.py:Mine", "train.steps=1"))
    succeed(*train("train.steps=2"))
    helper.write_text("TARGET = 2")
    assert "has been edited" in fail(*train())


def test_a_signed_url_among_the_options_stays_in_config_yaml(train, run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from distgan.models.families.resnet import ResNetGenerator\n"
        "class Mine(ResNetGenerator):\n"
        "    def __init__(self, settings, spec): super().__init__(settings, spec); print(settings.options)"
    )
    url = "https://example.org/prior.bin?sig=hush"
    succeed(*train(f"generator.architecture={tmp_path}/mine.py:Mine", f"generator.options.url={url}", "train.steps=1"))
    assert url in succeed(*train("train.steps=2"))
    assert [path.name for path, content in contents(run).items() if b"hush" in content] == ["config.yaml"]


def test_a_run_that_ended_before_its_first_line_keeps_its_settings(train, run):
    assert "diverged" in fail(*train("train.max_loss=0.001", "train.steps=1"))
    succeed("train", "tiny", f"run.dir={run}", "train.max_loss=1000")
    assert load_settings(run / "config.yaml").generator.width == 4
    assert "ignores checkpoint.keep" in succeed("train", run / "config.yaml", "checkpoint.keep=9")


def test_a_partial_copy_stands_for_itself_and_keeps_its_later_snapshots(run, left_alone):
    shutil.copytree(left_alone, run)
    for name in ("status.json", "attempts.jsonl", "checkpoints/8", "checkpoints/12"):
        remove(run / name)
    succeed("train", run / "config.yaml", "train.steps=5")
    assert status(run)["step"] == 5 and steps_in(run / "abandoned/1/snapshots") == [6, 12]


def test_other_weights_keep_their_own_best(run):
    for step, (weights, fid) in enumerate((("a", 9.0), ("b", 1.0), ("b", 2.0))):
        put(run, f"snapshots/{step}/generator.safetensors")
        store_result(run, step, fid=fid, weights_sha256={"inception": weights})
    assert best_scored_steps(RunFolder(run)) == {0, 1}


def test_a_report_neither_shows_nor_replaces_the_user_s_files(run, left_alone):
    shutil.copytree(left_alone, run)
    Image.new("RGB", (8, 8)).save(run / "samples/7.png")
    assert write_report([run]).read_text().count("data:image/") == 2
    put(run, "report.html")
    with pytest.raises(UserError, match="no report of distgan's"):
        write_report([run])


@pytest.mark.parametrize("name", ["photos/cat/0.png", "grid.png"])
def test_the_demo_leaves_the_user_s_pictures_alone(name, run):
    theirs = put(run, name)
    assert "another --out" in fail("demo", "--out", run) and contents(run) == theirs


def test_an_experiment_knows_which_weights_its_runs_began_with(train, run, left_alone, tmp_path):
    source = shutil.copytree(left_alone, tmp_path / "source")
    succeed(*train(f"train.init_from={source}", "train.steps=1"))
    settings = load_settings(run / "config.yaml")
    assert objections(RunFolder(run), settings) == []
    succeed("rollback", source, 8)
    assert objections(RunFolder(run), settings) == ["train.init_from: its weights are others"]


def test_a_file_that_only_has_the_name_of_a_result_or_of_samples_is_not_replaced(run):
    put(run, "eval/4.json", "set.npz")
    with pytest.raises(UserError, match="overwrit"):
        monitor._read(RunFolder(run), 4)
    with pytest.raises(UserError, match="overwrit"):
        check_npz_is_replaceable(run / "set.npz")


def test_a_log_that_cannot_be_written_is_named(train, run, left_alone):
    shutil.copytree(left_alone, run)
    limit = (run / "attempts.jsonl").stat().st_size + 10
    full = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    assert "attempts.jsonl" in fail(*train("train.steps=13"), prelude=full)
