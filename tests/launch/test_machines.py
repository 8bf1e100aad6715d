"""The shipped Accelerate configs."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from accelerate.commands.config import load_config_from_file

from tests.cluster.runs import assert_same_outcome, attempts
from tests.helpers import REPOSITORY, free_port
from tests.helpers import run as run_command


@pytest.mark.parametrize("name, machines, processes", [("one-gpu", 1, 1), ("one-node", 1, 8), ("many-nodes", 2, 16)])
def test_accelerate_reads_the_configs(name, machines, processes):
    config = load_config_from_file(f"{REPOSITORY}/launch/{name}.yaml")
    assert (config.num_machines, config.num_processes) == (machines, processes)


def test_two_machines_on_loopback_train_as_two_ranks_do(train, run, left_alone_on_two):
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        REPOSITORY / "launch/many-nodes.yaml",
    ]
    launch += ["--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    with ThreadPoolExecutor(2) as machines:
        list(machines.map(run_command, [[*launch, "--machine_rank", n, "-m", "distgan", *train()] for n in (0, 1)]))
    assert attempts(run)[0]["world_size"] == 2
    assert_same_outcome(run, left_alone_on_two)
