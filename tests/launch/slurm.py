"""A real two-node SLURM on loopback, started and stopped by the tests."""

import os
import re
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

from tests.cluster.warm import PATIENCE

PREEMPTION = """
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=urgent Nodes=n1,n2 PriorityTier=10 PreemptMode=OFF
PartitionName=graceful Nodes=n1,n2 PreemptMode=CANCEL GraceTime=120
PartitionName=abrupt Nodes=n1,n2 PreemptMode=CANCEL
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=100000
"""


class Cluster:
    def __init__(self, folder):
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *words):
        done = subprocess.run(list(map(str, words)), env=os.environ | self.env, capture_output=True, text=True)
        return done.stdout

    def field(self, job, name):
        return re.search(rf"\s{name}=(\S*)", self("scontrol", "show", "job", job))[1]

    def until(self, condition, job=None):
        """Meanwhile, spare a requeued job its two minutes of waiting."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self("squeue")
            if job and self.field(job, "Reason") == "BeginTime":
                time.sleep(1.5)  # a node refuses a job in the second in which it ended there
                self("scontrol", "update", f"JobId={job}", "StartTime=now")
            time.sleep(0.2)

    def outcome(self, job):
        self.until(lambda: not self("squeue", "-h", "-j", job), job)
        return self.field(job, "JobState"), int(self.field(job, "Restarts"))

    def clear(self):
        self("scancel", "--me")
        self.until(lambda: not self("squeue", "-h"))


@contextmanager
def running_cluster(slurm_up, folder):
    cluster = Cluster(folder)
    try:
        subprocess.run([slurm_up, folder], check=True)
        cluster.until(lambda: cluster("sinfo", "-hN", "-o%t").split() == ["idle"] * 2)
        with (folder / "slurm.conf").open("a") as config:
            config.write(PREEMPTION)
        cluster("scontrol", "reconfigure")
        cluster.until(lambda: "urgent" in cluster("sinfo"))
        yield cluster
        cluster.clear()
    finally:
        for path in folder.glob("*.pid"):
            with suppress(ProcessLookupError, FileNotFoundError):
                os.kill(int(path.read_text()), signal.SIGTERM)
