import json
import sys

import torch
from torch.testing import assert_close

from tests.helpers import REPOSITORY, launcher, run
from tests.networks import advanced, float64, make_trainer
from tests.training.test_step import EVERYTHING

RECIPES = [
    (),
    (*EVERYTHING, "train.bn_group=8", "discriminator.head=reacgan"),
    (*EVERYTHING, "train.micro_batch=2", "loss.adversarial=relativistic", "discriminator.head=adcgan"),
]


def test_two_ranks_take_the_step_of_one(tmp_path):
    run([*launcher(2), "-m", "tests.training.ranks_script", tmp_path, json.dumps(RECIPES)], cwd=REPOSITORY)
    (*first, alarm), (*second, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for recipe, ours, theirs in zip(RECIPES, first, second, strict=True):
        with float64():
            alone = advanced(make_trainer(*recipe), 3)
        assert_close(ours["state"], alone.state(), rtol=0, atol=1e-7)
        assert_close(ours["state"], theirs["state"], rtol=0, atol=0)
        assert not torch.isin(ours["z"], theirs["z"]).any()
    assert "ranks [1] differ" in alarm


def test_launches_that_would_train_alone_are_refused(tmp_path):
    script = tmp_path / "start.py"
    script.write_text("from distgan.runtime.ranks import start_runtime; start_runtime()")
    lone = run([sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=2", script], ok=False)
    assert "asked for 2 processes and started one" in lone.stderr
    assert "know nothing of each other" in run([sys.executable, script], {"SLURM_STEP_NUM_TASKS": 2}, ok=False).stderr
