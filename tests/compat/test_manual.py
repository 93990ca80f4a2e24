"""Every command in the manual that starts a job, run as it is printed, and the output that follows it there."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from support.ranks import free_port, run_command

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *(page for page in sorted((ROOT / "docs").glob("*.md")) if page.name != "parity.md")]
BLOCKS = [
    block for page in PAGES for block in re.findall(r"(?s)```sh\n([^`]*)```(?:\s*```text\n(.*?)```)?", page.read_text())
]
COMMANDS = {
    shlex.join(shlex.split(line, comments=True)): shown
    for lines, shown in reversed(BLOCKS)
    for line in lines.splitlines()
    if re.match(r"ddp-guard (check|run|parity)", line)
}


def without_numbers(text):
    return re.sub(r"\d[\d.e+-]*", "", text)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_finds_its_examples_fault_or_passes_the_fixed_one(command, tmp_path):
    words = command.replace("examples/", f"{ROOT}/examples/").replace(
        "torchrun", f"torchrun --master-port {free_port()}"
    )
    done = run_command(shlex.split(words), tmp_path, {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"})
    is_right = "--fixed" in command or "examples/cli" in command
    assert bool(re.search(r"(?m)^(error|warning)\[", done.stdout)) != is_right, done.stdout
    assert done.returncode in ((0,) if is_right else (0, 1)), done.stdout
    assert without_numbers(COMMANDS[command]) in without_numbers(done.stdout.replace(str(ROOT), "/project"))


def test_no_printed_output_is_left_out():
    assert sum(page.read_text().count("```text") for page in PAGES) == sum(map(bool, COMMANDS.values()))
