"""The commands that need no torch, from a cold start."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import table
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.report import files, run

COMMAND = Path(sys.executable).with_name("ddp-guard")


def seconds(words, folder):
    def once():
        start = time.perf_counter()
        subprocess.run([COMMAND, *words.split()], cwd=folder, capture_output=True, check=True)
        return time.perf_counter() - start

    return f"{sorted(once() for _ in range(5))[2]:.2f} s"


def main():
    with tempfile.TemporaryDirectory() as folder:
        for count in (3, 3000, 6000):
            report = run.new_report(8)
            report.findings = [Finding("unsynced-metric", "warning", f"key {i}", "It differs.") for i in range(count)]
            files.write_json(report, f"{folder}/{count}-findings.json")
        commands = ["--help", "--version", "rules", "explain slow-rank", "report 3-findings.json"]
        commands += [f"report {count}-findings.json --html" for count in (3, 3000, 6000)]
        table(["`ddp-guard`", "Time"], ((f"`{words}`", seconds(words, folder)) for words in commands))
