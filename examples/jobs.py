"""What the examples share around their training code: the command line, the Trainer and the report."""

import argparse
import json
import logging
import os
import sys
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch._dynamo  # optimizers import it; do that once, and not in every fork

import lightning_ddp_guard as guard

torch.set_num_threads(1)  # a thread pool does not survive a fork
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
logging.disable(logging.INFO)
warnings.filterwarnings("ignore", module="lightning[.]")


@dataclass(frozen=True)
class Job:
    """One run of an example. The faults that are not in `faults` are fixed."""

    faults: tuple[str, ...]
    ranks: int
    epochs: int
    seed: int = 0
    report_dir: Path = field(default_factory=lambda: Path(tempfile.mkdtemp(prefix="ddp-guard-")))

    def trainer(self, every_n_steps=None, **options):
        """Seeds everything, so call it before making the model."""
        pl.seed_everything(self.seed, verbose=False)
        # Forked ranks start in a fraction of a second, and "never" lets a faulty job show its harm.
        strategy = guard.DDPGuardStrategy(
            start_method="fork", fail_on="never", report_dir=self.report_dir, every_n_steps=every_n_steps
        )
        return pl.Trainer(
            strategy=strategy,
            accelerator="cpu",
            devices=self.ranks,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **{"max_epochs": self.epochs} | options,
        )

    def report(self):
        return json.loads((self.report_dir / "report.json").read_text())

    def alarms(self):
        """The rules that gave a warning or an error, or whose check crashed."""
        report = self.report()
        fired = {finding["rule"] for finding in report["findings"] if finding["severity"] != "info"}
        crashed = {rule for rule, check in report["checks"].items() if check["status"] == "crashed"}
        return fired | {f"{rule} (crashed)" for rule in crashed}


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def from_command_line(description, faults, ranks, epochs):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fixed", nargs="*", choices=faults, help="fix these faults; with no name, all")
    parser.add_argument("--ranks", type=int, choices=(1, 2, 4, 8), default=ranks)
    parser.add_argument("--epochs", type=positive, default=epochs)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--report-dir", type=Path, default=argparse.SUPPRESS, help="default: a temporary one")
    options = vars(parser.parse_args())
    fixed = options.pop("fixed")
    fixed = () if fixed is None else fixed or faults
    return Job(tuple(fault for fault in faults if fault not in fixed), **options)
