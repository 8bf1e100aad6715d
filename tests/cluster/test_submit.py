"""What `submit` checks and writes, without a cluster."""

import shutil
import subprocess
import sys

import pytest

from distgan.errors import UserError
from distgan.launch.scripts import seconds_of
from distgan.launch.sweeps import expand
from tests.cluster.runs import arguments, contents
from tests.cluster.warm import fail, succeed
from tests.helpers import run as run_command


@pytest.fixture
def submit(shards, run):
    return lambda *more: ["submit", *arguments(shards, run), "--gpus-per-node", 0, *more]


def test_a_dry_run_prints_the_script_and_loads_no_torch(submit, run):
    words = submit("--nodes", 2, "--gpus-per-node", 4, "--time", "12:00:00", "--partition", "gpu", "--account", "lab")
    words += ["--qos", "long", "--mem", "200G", "--cpus", 32, "--setup", "module load cuda", "--cache", "/scratch/c"]
    words += ["--prefix", "apptainer exec --nv 'my image.sif'", "--sbatch", "constraint=a|b", "--sbatch=--exclusive"]
    done = run_command([sys.executable, "-X", "importtime", "-m", "distgan", *words, "--dry-run"])
    directives = "nodes=2 gpus-per-node=4 time=12:00:00 partition=gpu account=lab qos=long mem=200G cpus-per-task=32"
    directives += " constraint='a|b' exclusive signal=B:USR1@300 requeue"
    wanted = [f"#SBATCH --{directive}" for directive in directives.split()]
    wanted += ["module load cuda", "export DISTGAN_CACHE=/scratch/c", "PREFIX=(apptainer exec --nv 'my image.sif')"]
    assert set(wanted) <= set(done.stdout.splitlines())
    subprocess.run(["bash", "-n"], input=done.stdout, text=True, check=True)
    assert not {"torch", "numpy"} & {line.split()[-1] for line in done.stderr.splitlines()}
    assert not run.exists()


@pytest.mark.parametrize(
    "more, words",
    [
        (["data.path=/no/such/shards"], "/no/such/shards"),
        (["eval.every=6"], "DISTGAN_INCEPTION_WEIGHTS"),
        (["--eval"], "DISTGAN_INCEPTION_WEIGHTS"),
        (["--eval-only"], "no snapshot"),
        (["eval.reference=/no/such/images"], "/no/such/images"),
        (["train.init_from=/no/such/run"], "/no/such/run"),
        (["--nodes", 3], "cannot be shared equally by 3"),
        (["--time", "12h"], "no time limit"),
        (["--time", "5", "--warning", 300], "never train"),
        (["--partition", "gpu\ntouch x"], "line break"),
        (["--sbatch", "array=0-3"], "--sweep"),
        (["--prefix", "apptainer 'exec"], "--prefix"),
        (["--sweep", "run.sed=0,1"], "run.seed"),
        (["--sweep", "optim.g_lr=1e-4,fast"], "optim.g_lr"),
    ],
)
def test_mistakes_are_found_before_anything_is_written(more, words, submit, run, tmp_path):
    environment = {"DISTGAN_INCEPTION_WEIGHTS": tmp_path / "absent.pth", "PATH": tmp_path}
    assert words in fail(*submit(*more), env=environment)
    assert not run.exists()


def test_no_sbatch(submit, run, tmp_path):
    assert "no `sbatch` here" in fail(*submit(), env={"PATH": tmp_path})
    assert not run.exists()


def test_another_run_is_refused_and_a_finished_one_is_not_queued(submit, run, left_alone, tmp_path):
    shutil.copytree(left_alone, run)
    before = contents(run)
    assert "generator.width: 4 before, 8 now" in fail(*submit("generator.width=8"), env={"PATH": tmp_path})
    assert "no steps left" in succeed(*submit(), env={"PATH": tmp_path})
    assert contents(run) == before


def test_a_sweep_queues_only_its_unfinished_runs(submit, run, left_alone):
    shutil.copytree(left_alone, run / "run.seed-0")
    script = succeed(*submit("--sweep", "run.seed=0..2", "--dry-run"))
    assert "#SBATCH --array=1,2\n" in script and f"{run}/run.seed-2)" in script


def test_sweeps_combine_and_keep_lists_whole():
    runs = expand(["run.seed=0..1", "optim.betas=[0,0.9],[0.5,0.99]"])
    assert list(runs.values())[1] == ["run.seed=0", "optim.betas=[0.5,0.99]"] and len(runs) == 4
    assert not any("/" in name for name in expand(["data.path=../a,/b/c"]))
    for sweeps in (["run.seed=0..999999999"], ["run.seed=1,1"], ["run.seed"], ["run.dir=a,b"]):
        with pytest.raises(UserError):
            expand(sweeps)


@pytest.mark.parametrize(
    "time, minutes", [("90", 90), ("5:30", 6), ("12:00:00", 720), ("2-1", 2940), ("1-0:30", 1470), ("1-0:0:60", 1441)]
)
def test_time_limits_are_read_as_slurm_reads_them(time, minutes):
    assert seconds_of(time) == minutes * 60
