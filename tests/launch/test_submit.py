"""What `submit` checks and writes, without a cluster."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from distgan.core.errors import UserError
from distgan.evaluation.monitor import scorer_for
from distgan.evaluation.options import Options
from distgan.launch.options import for_scoring, sbatch_options, srun_words
from distgan.launch.scripts import seconds_of
from distgan.launch.sweeps import expand
from distgan.runtime.ranks import Runtime
from tests.cluster.runs import arguments, contents
from tests.cluster.warm import fail, succeed
from tests.data.making import numbered, write_tar
from tests.data.servers import Files, serving
from tests.helpers import run as run_command
from tests.latents import latent_set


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
        (["loss.adversarial=absent.py:Mine"], "there is no absent.py"),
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
        (["--sbatch", "gres=gpu:8"], "--gpus-per-node is 0"),
        (["--setup", "#SBATCH --exclusive"], "--sbatch"),
        (["--sweep", "optim.decay_start=0,5"], "optim.decay_start has no effect"),
        (["--eval-only", "--warning", 60], "--warning"),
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


def test_what_the_latents_cannot_give_is_refused_before_the_queue(submit, tmp_path):
    latents = f"data.path={latent_set(tmp_path, flips=False)}"
    assert "holds only pixels" in fail(*submit("data.latents=true", "--dry-run"))
    assert "--no-flips" in fail(*submit(latents, "--dry-run"))
    assert "cannot be fitted" in fail(*submit(latents, "augment.flip=false", "data.size=32", "--dry-run"))
    assert "#SBATCH" in succeed(*submit(latents, "augment.flip=false", "--dry-run"))


@pytest.mark.parametrize("lost", "ab")
def test_a_sweep_finds_the_vae_of_each_set(submit, tmp_path, lost):
    paths = ",".join(str(latent_set(tmp_path / name)) for name in "ab")
    shutil.rmtree(tmp_path / lost / "vae")
    assert "There is no folder" in fail(*submit("--sweep", f"data.path={paths}", "--dry-run"))


def test_a_sweep_queues_only_its_unfinished_runs(submit, run, left_alone):
    shutil.copytree(left_alone, run / "run.seed-0")
    script = succeed(*submit("--sweep", "run.seed=0..2", "--dry-run"))
    assert "#SBATCH --array=1,2\n" in script and f"{run}/run.seed-2)" in script


def test_sweeps_combine_and_keep_lists_whole():
    runs = expand(["run.seed=0..1", "optim.betas=[0,0.9],[0.5,0.99]"])
    assert list(runs.values())[1] == ["run.seed=0", "optim.betas=[0.5,0.99]"] and len(runs) == 4
    assert not any("/" in name for name in expand(["data.path=../a,/b/c"]))
    assert not any("hush" in name for name in expand(["data.path=http://h/a?sig=hush,http://me:hush@h/b"]))
    for sweeps in (["run.seed=0..999999999"], ["run.seed=1,1"], ["run.seed"], ["run.dir=a,b"]):
        with pytest.raises(UserError):
            expand(sweeps)


@pytest.mark.parametrize(
    "time, minutes", [("90", 90), ("5:30", 6), ("12:00:00", 720), ("2-1", 2940), ("1-0:30", 1470), ("1-0:0:60", 1441)]
)
def test_time_limits_are_read_as_slurm_reads_them(time, minutes):
    assert seconds_of(time) == minutes * 60


def spelled(options):
    return " ".join(name if value is None else f"{name}={value}" for name, value in sorted(options.items()))


@pytest.mark.parametrize(
    "flags, gpus, training, scoring",
    [
        ([], 1, "cpus-per-task=6 gpus-per-node=1", None),
        (["gres=gpu:8"], 8, "cpus-per-task=48 gres=gpu:8", "cpus-per-task=6 gres=gpu:1"),
        (
            ["--gres tmp:9G,gpu:a100:2", "-c8"],
            2,
            "cpus-per-task=8 gres=tmp:9G,gpu:a100:2",
            "cpus-per-task=4 gres=gpu:a100:1,tmp:9G",
        ),
        (["gres=gpu:v100"], 1, "cpus-per-task=6 gres=gpu:v100", None),
        (["gres=gpu:2", "exclusive"], 2, "cpus-per-task=12 exclusive gres=gpu:2", "cpus-per-task=6 gres=gpu:1"),
        (["gres=gpumem:20g"], 1, "cpus-per-task=6 gpus-per-node=1 gres=gpumem:20g", None),
        (["-G h100:8"], 4, "cpus-per-task=24 gpus-per-node=h100:4", "cpus-per-task=6 gpus-per-node=h100:1"),
        (["gpus-per-task=2", "cpus-per-gpu=4"], 2, "cpus-per-gpu=4 gpus-per-task=2", "cpus-per-gpu=4 gpus-per-task=1"),
        (
            ["-w n[1-2]", "-H"],
            1,
            "cpus-per-task=6 gpus-per-node=1 hold nodelist=n[1-2]",
            "cpus-per-task=6 gpus-per-node=1 hold",
        ),
    ],
)
def test_each_spelling_of_a_request_replaces_the_script_s_own(flags, gpus, training, scoring):
    options, found = sbatch_options(2, None, {}, flags)
    assert (found, spelled(options)) == (gpus, training)
    assert spelled(for_scoring(options, 2, gpus)) == (scoring or training)


@pytest.mark.parametrize(
    "flags, named",
    [
        ("-N4", "--nodes"),
        ("-n16", "--ntasks"),
        ("tasks-per-node=8", "--tasks-per-node"),
        ("ntasks-per-gpu=1", "--ntasks-per-gpu"),
        ("-t60", "--time"),
        ("gpus-per-socket=2", "--gpus-per-socket"),
        ("gpus-per-no=8", "gpus-per-node"),
        ("gpus=3", "equally"),
        ("gpus=many", "no number"),
        ("gpus=4 gres=gpu:2", "--gres and --gpus"),
        ("gres=gpu:2 gres=tmp:1G", "--gres is given twice"),
        ("-c4 cpus-per-gpu=4", "--cpus-per-task and --cpus-per-gpu"),
        ("-c0", "above 0"),
        ("mem-per-cpu=4G", "--mem and --mem-per-cpu"),
        ("-pcpu", "--partition is given twice"),
        ("constraint=", "--constraint has no value"),
        ("signal=TERM@60", "--warning"),
        ("test-only", "--dry-run"),
        ("container-image=x.sqsh", "--srun"),
    ],
)
def test_a_flag_that_cannot_act_is_refused_by_name(flags, named):
    with pytest.raises(UserError, match=named):
        sbatch_options(2, None, {"mem": "9G", "partition": "gpu"}, flags.split())


def test_srun_keeps_its_layout():
    with pytest.raises(UserError, match="--ntasks"):
        srun_words(["ntasks=2"])


@pytest.fixture
def tools(tmp_path):
    """Stand-ins for commands, in a folder for PATH. Each adds its words and SBATCH_ variables to NAME.calls."""

    def make(**answers):
        for name, answer in answers.items():
            (tmp_path / name).write_text(f'#!/bin/bash\necho "$@" ${{!SBATCH_@}} >>"$0.calls"\n{answer}\n')
            (tmp_path / name).chmod(0o755)
        return {"PATH": f"{tmp_path}:/usr/bin:/bin"}

    return make


def test_a_job_on_another_cluster_is_followed_there(submit, run, tools, tmp_path, inception_weights):
    listing = '[[ $1 == --clusters=far ]] && printf "CLUSTER: far\\n77 PENDING\\n"; true'
    environment = tools(sbatch="echo '77;far'", squeue=listing) | {"DISTGAN_INCEPTION_WEIGHTS": inception_weights}
    environment |= {"SBATCH_GRES": "gpu:8", "SBATCH_TIMELIMIT": "5", "SBATCH_ACCOUNT": "lab"}
    assert "77 on cluster far" in succeed(*submit("--sbatch", "-M near,far", "--eval"), env=environment)
    training, scoring = (tmp_path / "sbatch.calls").read_text().splitlines()
    assert training.endswith("train.sbatch SBATCH_ACCOUNT") and "afterok:77" in scoring and "--clusters=far" in scoring
    assert json.loads(succeed("status", run, "--json", env=environment))["job_state"] == "pending"
    assert "scancel --clusters=far 77" in fail(*submit(), env=environment)
    tools(squeue="echo 'Unable to contact slurm controller' >&2; exit 1")
    assert "does not say whether job 77" in fail(*submit(), env=environment)


def test_the_scoring_job_reads_the_data_as_the_run_does(run, tools, tmp_path, inception_weights, monkeypatch):
    files = {"9.png": b"damaged", "9.json": b'{"site": "a", "label": 0}'}
    for number in range(4):
        files[f"{number}.png"] = numbered(number)
        files[f"{number}.json"] = json.dumps({"site": "ab"[number % 2], "label": number}).encode()
    write_tar(tmp_path / "data/0.tar", files)
    environment = tools(sbatch="echo 7", srun='shift 3; exec "$@"', python="printf '%s\\n' \"$@\"")
    environment |= {"DISTGAN_INCEPTION_WEIGHTS": inception_weights, "DISTGAN_CACHE": tmp_path / "cache"}
    for name in ("DISTGAN_INCEPTION_WEIGHTS", "DISTGAN_CACHE"):
        monkeypatch.setenv(name, str(environment[name]))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(Files, folder=tmp_path / "data", token="?sig=hush") as server:
        data = [f"data.path={server.url}/0.tar?sig=hush", "data.label=site", "data.skip_damaged=true"]
        options = ["--eval", "--srun", "container-image=a b$(x)", "--python", tmp_path / "python"]
        succeed("submit", "tiny", *data, "data.condition=class", f"run.dir={run}", *options, env=environment)
        assert [path.name for path, content in contents(run).items() if b"hush" in content] == ["config.yaml"]
        _, _, _, generated, real, *flags = run_command(["bash", run / "score.sbatch"], environment).stdout.split()
        assert {"--columns=site", "--condition=class"} <= set(flags)
        assert (tmp_path / "srun.calls").read_text().startswith("--container-image=a b$(x) --ntasks=1")
        source = scorer_for(generated, real, Options(), Runtime(torch.device("cpu"))).real.source
        assert source.condition.names == ("a", "b") and [item.condition for item in source.items()] == [0, 1, 0, 1]


def test_the_scoring_job_may_load_the_run_s_plug_ins(submit, run, tools, tmp_path, inception_weights):
    (tmp_path / "my nets.py").touch()
    environment = tools(sbatch="echo 7", python='echo "$PWD $DISTGAN_PLUGINS"')
    environment |= {"DISTGAN_INCEPTION_WEIGHTS": inception_weights}
    words = submit("generator.architecture=my nets.py:G", "--eval", "--python", tmp_path / "python")
    succeed(*words, env=environment, cwd=tmp_path)
    assert run_command(["bash", run / "score.sbatch"], environment).stdout == f"{tmp_path} my nets.py:G,\n"


def test_the_run_s_shards_are_known_at_another_place(run, tmp_path, inception_weights, monkeypatch):
    monkeypatch.setenv("DISTGAN_INCEPTION_WEIGHTS", str(inception_weights))
    write_tar(tmp_path / "here/0.tar", {f"{number}.png": numbered(number) for number in range(4)} | {"9.png": b"bad"})
    succeed("train", *arguments(tmp_path / "here", run, "data.skip_damaged=true", "data.size=8", "train.steps=1"))
    moved = (tmp_path / "here").rename(tmp_path / "there")
    source = scorer_for(str(run), str(moved), Options(), Runtime(torch.device("cpu"))).real.source
    assert len(list(source.items())) == 4


def test_the_user_s_files_neither_vanish_nor_hide_a_job_s_progress(submit, run, tools):
    for name in ("train.sbatch", "checkpoints/99999.pt"):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("mine")
    step = f"{run}/checkpoints/$SLURM_RESTART_COUNT"
    environment = tools(sbatch="echo 7", scontrol="true", srun=f"mkdir {step}; touch {step}/checkpoint.json")
    succeed(*submit("--max-stalls", 1), env=environment)
    assert (run / "train.kept-1.sbatch").read_text() == "mine"
    for count in "123":
        job = environment | {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": count}
        assert "requeueing" in run_command(["bash", run / "train.sbatch"], job).stdout
