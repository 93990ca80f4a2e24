"""python -m benchmarks [steps] [fit] [growth] [digests] [memory] [ranks] [meshes] [slow_rank] [commands] [check]"""

import importlib
import logging
import os
import sys
import warnings

os.environ["OMP_NUM_THREADS"] = "1"  # one core a rank
os.environ["RES_OPTIONS"] = "attempts:0"  # torch asks the name server about each of 1,024 store connections
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # and would warn of each
PARTS = ("steps", "fit", "growth", "digests", "memory", "ranks", "meshes", "slow_rank", "commands", "check")

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"There is no benchmark {min(unknown)!r}. Valid choices: {', '.join(PARTS)}.")
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
importlib.import_module("torch._dynamo")  # optimizers import it; pay for that once, before forking
for part in sys.argv[1:] or PARTS:
    importlib.import_module(f"benchmarks.{part}").main()
