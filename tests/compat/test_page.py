"""report.html in headless Chromium. Screenshots go to the test's temporary folder."""

import os
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright
from support.jobs import Classifier, fit
from support.ranks import rank

from lightning_ddp_guard.checks.divergence.rules import diverged_weights
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.ranks import evidence
from lightning_ddp_guard.report import html, run
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.report.folder import StoredRun

HOSTILE = "<script>document.title='run'</script><img src=x onerror=\"document.title='run'\">" + "x" * 90
LOWEST_CONTRAST = """() => {
    const light = colour => {
        const linear = v => (v /= 255) <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4;
        const [r, g, b] = colour.match(/[\\d.]+/g).map(linear);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    return Math.min(...[...document.querySelectorAll("h1, p, th, td, small, .tag")].map(element => {
        const ink = light(getComputedStyle(element).color);
        const paper = light(getComputedStyle(element.closest("article, body")).backgroundColor);
        return Math.max(ink / paper, paper / ink);
    }));
}"""


@pytest.fixture
def visit(tmp_path):
    """Playwright starts at the first visit, after any ranks were forked."""
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "install Chromium, or name it in CHROMIUM"
    with ExitStack() as stack:

        def opened(path, scheme="light", width=1000):
            browser = stack.enter_context(sync_playwright()).chromium.launch(
                executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
            )
            page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800}, offline=True)
            asked = []
            page.on("request", lambda request: asked.append(request.url))
            page.goto(path.as_uri())
            page.screenshot(path=tmp_path / f"{scheme}-{width}.png", full_page=True)
            assert asked == [path.as_uri()]
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(LOWEST_CONTRAST) >= 4.5
            return page

        yield opened


class Drifts(Classifier):
    def on_train_batch_end(self, *_):
        if rank() == 1 and self.global_step == 6:
            self.head.bias.data += 1e-3


@pytest.mark.parametrize(("scheme", "paper"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(20, 23, 26)")])
def test_the_page_of_a_real_divergence(launch, visit, scheme, paper):
    outcome = launch(lambda: fit(Drifts(), guarded={"fail_on": "never", "every_n_steps": 2}), ranks=3)
    page = visit(outcome.folder / "report/report.html", scheme)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == paper
    assert page.locator("h1").inner_text() == "1 error found"
    assert page.locator("h2").all_inner_texts()[:3] == ["Findings", "Where the weights diverged", "Not checked"]
    assert "head.bias" in page.locator("article").first.inner_text()
    assert "First seen at step 6, on rank 1. Last equal at step 4." in page.locator("figcaption").inner_text()


@pytest.mark.parametrize(("scheme", "width"), [("light", 1000), ("dark", 1000), ("light", 400)])
def test_256_ranks_and_a_hostile_name(tmp_path, visit, scheme, width):
    report = Report(256)
    digests = ["odd" if rank == 137 else "same" for rank in range(256)]
    report.add(diverged_weights(["encoder.layer4.2.conv3.weight"], 1, digests, "Last known equal at step 300."))
    values = evidence([f"{rank / 256:.3f}" for rank in range(256)])
    report.add(Finding("unsynced-metric", "warning", HOSTILE, f"{HOSTILE} differs.", HOSTILE, ranks=values))
    report.mark("split-leak", "skipped", HOSTILE)
    odd = {400: [[137, 137]], 500: [[136, 143]], 600: [[0, 0], [128, 143], [255, 255]]}
    steps = [1, 2, 4, 8, 16, 32, 64, 100, 200, 300, *odd]
    report.sections["weight_audits"] = [{"step": step, "odd": odd.get(step, [])} for step in steps]
    (path := tmp_path / "report.html").write_text(html.render(report))
    page = visit(path, scheme, width)
    assert page.title() == "ddp-guard: 1 error found"
    assert page.locator("script, img").count() == 0 and HOSTILE in page.locator("article").last.inner_text()
    assert page.locator("article tr").count() <= 16
    assert "on rank 137" in page.locator("figcaption").inner_text()
    assert page.locator(".odd").first.bounding_box()["height"] >= 2


def test_a_sweep_on_a_phone(tmp_path, visit):
    reports = [run.new_report(8) for _ in range(3)]
    reports[1].add(diverged_weights(["encoder.layer4.2.conv3.weight"], 1, ["same", "odd"], "Last equal at step 3."))
    runs = [StoredRun(f"{'sweep' * 12}/{index}/report.json", True, report) for index, report in enumerate(reports)]
    (path := tmp_path / "report.html").write_text(html.render_runs(runs))
    page = visit(path, width=400)
    assert page.locator("h1").all_inner_texts()[:3] == ["3 runs", "No fault found so far", "1 error found"]
