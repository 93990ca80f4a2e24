"""`ddp-guard report`, `rules` and `explain`."""

import json
import math
import subprocess
import sys

import pytest

from lightning_ddp_guard.cli import main
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.rule import RULES
from lightning_ddp_guard.report import files
from lightning_ddp_guard.report.document import Report


def report_with(severity):
    report = Report(8)
    report.add(Finding("ungathered-queue", severity, "bank", "Local keys.", "gather", ranks={"1-7": "lost"}))
    report.mark("split-leak", "skipped", "there is no validation data")
    return report


@pytest.fixture
def stored(tmp_path):
    path = tmp_path / "ddp_guard/report.json"
    files.write_json(report_with("error"), str(path))
    return path


@pytest.mark.parametrize(
    ("severity", "flags", "code"),
    [
        ("error", [], 1),
        ("warning", [], 0),
        ("warning", ["--fail-on", "Warning"], 1),
        ("info", ["--fail-on=warning"], 0),
    ],
)
def test_the_exit_code_is_for_ci(stored, severity, flags, code):
    files.write_json(report_with(severity), str(stored))
    assert main(["report", str(stored), *flags]) == code


@pytest.mark.parametrize("up", [0, 1, 2])
def test_the_file_its_folder_or_the_log_folder(stored, capsys, up):
    main(["report", str([stored, *stored.parents][up])])
    shown = capsys.readouterr().out
    for part in ("error[ungathered-queue] bank", "ranks 1-7   lost", "fix: gather", "there is no validation data"):
        assert part in shown


def test_the_page_goes_beside_the_json_or_where_asked(stored, tmp_path):
    main(["report", str(stored.parent), "--html"])
    main(["report", str(stored), "-o", str(tmp_path / "new/page.html")])
    assert "1 error found" in stored.with_suffix(".html").read_text()
    assert (tmp_path / "new/page.html").read_text() == stored.with_suffix(".html").read_text()


def test_the_page_never_replaces_the_report(stored, capsys):
    before = stored.read_text()
    assert main(["report", str(stored), "-o", str(stored)]) == 2
    assert "is the report itself" in capsys.readouterr().err and stored.read_text() == before


def test_a_page_that_cannot_be_written(stored, capsys):
    assert main(["report", str(stored), "-o", str(stored / "page.html")]) == 2
    assert "cannot write" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_again_on_windows(stored, encoding):
    stored.write_bytes(stored.read_text().replace("\n", "\r\n").encode(encoding))
    assert main(["report", str(stored)]) == 1


def changed(**fields):
    return json.dumps(report_with("error").to_dict() | fields).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (changed()[:90], "truncated or not JSON"),
        (b"", "truncated or not JSON"),
        (b"\x80\x02\x8a\xff", "not a text file"),
        (b"[]", "not a ddp-guard report"),
        (changed(schema=2), "from a newer release"),
        (changed(findings=[{"rule": "x"}]), "missing or of the wrong type"),
        (changed(findings=[report_with("error").findings[0].to_dict() | {"severity": "fatal"}]), "'fatal'"),
        (changed(findings=[report_with("error").findings[0].to_dict() | {"message": None}]), "wrong type"),
        (changed(checks=[]), "wrong type"),
        (changed(findings=[report_with("error").findings[0].to_dict() | {"rule": ["x"]}]), "findings[0].rule"),
        (changed(run=[1]), "wrong type"),
        (changed(world_size=math.inf), "infinite"),
        (changed(world_size=10**400), "too large"),
        (b"[" * 100_000, "levels deep"),
        (changed(cost=json.loads("[" * 500 + "]" * 500)), "levels deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_report_is_explained(stored, capsys, content, cause):
    stored.write_bytes(content)
    assert main(["report", str(stored)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_sweep_is_summed_up_and_a_damaged_run_hides_no_other(tmp_path, capsys):
    for name, severity in (("a", "error"), ("b/version_0", "info")):
        files.write_json(report_with(severity), str(tmp_path / name / "ddp_guard/report.json"))
    assert main(["report", str(tmp_path), "--html"]) == 1 and "2 runs" in (tmp_path / "report.html").read_text()
    assert "note[ungathered-queue]" in capsys.readouterr().out
    (tmp_path / "b/version_0/ddp_guard/report.json").write_text("{")
    assert main(["report", str(tmp_path)]) == 2 and "error[ungathered-queue]" in capsys.readouterr().out


@pytest.mark.parametrize(
    "words", [["--help"], ["--version"], ["rules"], ["explain", "slow-rank"], ["report", ".", "--html"]]
)
def test_commands_for_a_login_node_need_no_torch(stored, words):
    code = "import sys; sys.modules.update(torch=None, numpy=None, lightning=None); from lightning_ddp_guard import cli"
    command = [sys.executable, "-c", f"{code}; sys.exit(cli.main())", *words]
    done = subprocess.run(command, cwd=stored.parent, capture_output=True, text=True, timeout=60)
    assert done.returncode == (words[0] == "report") and done.stdout and "Traceback" not in done.stderr


def test_a_missing_report(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "report.json: there is no such file" in capsys.readouterr().err


def test_fields_of_a_later_release_are_passed_over(stored):
    stored.write_bytes(changed(novel=[1], findings=[report_with("error").findings[0].to_dict() | {"novel": 1}]))
    assert main(["report", str(stored), "--html"]) == 1


def test_rules_lists_each_once(capsys):
    assert main(["rules"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert sorted(listed) == sorted(RULES)


def test_explain_takes_a_rule_as_typed_and_suggests_one(capsys):
    assert main(["explain", " Ungathered_Queue"]) == 0
    assert "gather_distributed=True" in capsys.readouterr().out
    assert main(["explain", "ungathered"]) == 2
    assert "Did you mean 'ungathered-queue'" in capsys.readouterr().err
