"""The README's first command."""

import re

from lightning_ddp_guard.cli import main


def without_numbers(text):
    return re.sub(r"\d[\d.e+-]*", "", text)


def test_the_check_prints_what_the_readme_shows_and_passes_the_fixed_script(request, monkeypatch, capsys):
    monkeypatch.chdir(root := request.config.rootpath)
    readme = (root / "README.md").read_text()
    command, shown = (re.search(rf"```{kind}\n(.*?)```", readme, re.DOTALL)[1] for kind in ("sh", "text"))
    assert main(command.split()[1:]) == 1
    assert without_numbers(shown) in without_numbers(capsys.readouterr().out.replace(str(root), "/project"))
    assert main([*command.split()[1:], "--fixed"]) == 0
