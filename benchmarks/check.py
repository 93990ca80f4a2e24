"""The whole of `ddp-guard check`, start-up included. `python -m benchmarks.check SCRIPT...` times other scripts."""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import table

ROOT = Path(__file__).parents[1]
RESNET = "benchmarks/resnet_on_gpus.py"
JOBS = {
    "SimCLR on digits, plain DDP, two faults": ["examples/simclr_on_gpus.py"],
    "MoCo v3 on digits, Trainer, one fault": ["examples/local_negatives.py"],
    "ResNet-18, 224 px, 16 images a rank, plain DDP": [RESNET, "plain"],
    "The same with a Trainer, and so with a resume": [RESNET, "trainer"],
}


def timed(arguments):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [Path(sys.executable).with_name("ddp-guard"), "check", *arguments]
    start = time.monotonic()
    done = subprocess.run(command, cwd=ROOT, env=environment | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    return done.returncode, f"{time.monotonic() - start:.0f} s"


def main(jobs=JOBS):
    table(["Script", "Exit", "Time"], ((name, *timed(arguments)) for name, arguments in jobs.items()))


if __name__ == "__main__":
    main({Path(script).name: [Path(script).resolve()] for script in sys.argv[1:]} or JOBS)
