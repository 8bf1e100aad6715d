"""Every GPU test and timing, into gpu-check.json. Arguments are added to each `distgan bench`, such as --beside."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from distgan.files import write_json

RESULTS = Path("gpu-check.json")
BENCHMARKS = {
    "biggan-cifar10": ["--stages", "step,sample,score"],
    "biggan-imagenet128": ["train.batch_size=256", "data.classes=1000", "--stages", "step,checkpoint,sample"],
}


def run(*words: str) -> dict[str, object]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout, flush=True)
    return {
        "passed": done.returncode == 0,
        "seconds": round(time.perf_counter() - start),
        "output": done.stdout[-4000:],
    }


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("These checks need a CUDA device.")
    checks = {"tests": run("pytest", "-q", "-m", "gpu", "-n", "4")}
    results = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "checks": checks}
    for preset, words in BENCHMARKS.items():
        write_json(RESULTS, results)
        with tempfile.TemporaryDirectory() as scratch:
            rows = Path(scratch) / "rows.json"
            checks[preset] = run("distgan", "bench", preset, *words, "--json", str(rows), *sys.argv[1:])
            checks[preset]["timings"] = json.loads(rows.read_text()) if rows.exists() else []
    write_json(RESULTS, results)
    sys.exit(not all(check["passed"] for check in checks.values()))


if __name__ == "__main__":
    main()
