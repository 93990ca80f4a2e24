"""The manual's snippets, run as a reader would, and its generated page and links."""

import functools
import re
import shlex
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from support.jobs import QUIET, Classifier, shuffled, trained

import lightning_ddp_guard as guard
from lightning_ddp_guard import cli
from lightning_ddp_guard.checks import defaults
from lightning_ddp_guard.core import options
from lightning_ddp_guard.core.rule import RULES
from lightning_ddp_guard.report import rules_page

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        if page.name not in ("parity.md", "rules.md")
        for number, code in enumerate(re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
    ]


class Model(Classifier):
    def __init__(self):
        super().__init__(torch.nn.BatchNorm1d(12))


@pytest.mark.parametrize("code", snippets("python"))
def test_python_snippets_run(launch, code):
    def job():
        given = {"Trainer": functools.partial(pl.Trainer, **QUIET, devices=2, max_epochs=1), "guard": guard}
        given |= {"Model": Model, "model": Model(), "loader": shuffled(), "torch": torch, "F": torch.nn.functional}
        exec(code.replace('accelerator="gpu", devices=8', 'accelerator="cpu", devices=2'), given)

    launch(job).finished()


@pytest.mark.parametrize("code", snippets("yaml"))
def test_yaml_snippets_load(launch, code):
    def job():
        Path("config.yaml").write_text(code)
        trainer = LightningCLI(Model, args=["--config", "config.yaml", "--trainer.accelerator=cpu"], run=False).trainer
        return [type(part).__module__ for part in (trainer.strategy, *trainer.callbacks)]

    assert any("lightning_ddp_guard" in module for module in launch(job, ranks=1).finished().results[0])


@pytest.mark.parametrize("code", snippets("toml"))
def test_toml_snippets_load(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text(code)
    assert options.resolve() != options.Options() and defaults.reference()


def test_the_readme_counts_the_rules():
    runtime = [rule for rule in RULES.values() if rule.family != "parity"]
    text = " ".join(PAGES[0].read_text().split())
    assert f"[{len(runtime)} rules]" in text and f"{sum(rule.repairable for rule in runtime)} of them" in text


def test_the_commands_that_symptoms_lead_to_parse():
    for command in re.findall(r"`ddp-guard ([^`]+)`", (ROOT / "docs/symptoms.md").read_text()):
        assert cli._parser().parse_args(command.split()).run


@pytest.mark.parametrize("code", snippets("sh"))
def test_shell_snippets(launch, code, monkeypatch):
    """`ddp-guard` commands are run. Those that build environments or start jobs are run by `make compat`."""
    monkeypatch.chdir(launch(lambda: trained(Classifier()), env={"DDP_GUARD_REPORT_DIR": "ddp_guard"}).folder)
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for words in (shlex.split(line, comments=True) for line in code.splitlines()):
        if words[0] == "ddp-guard" and words[1] not in ("check", "parity", "run"):
            assert cli.main(words[1:]) == 0
        elif words[0] == "make":
            assert words[1] in targets
        else:
            assert all((ROOT / word).exists() for word in words if word.startswith("examples/"))


def test_the_rules_page_is_current():
    assert (ROOT / "docs" / "rules.md").read_text() == rules_page.markdown(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], target
