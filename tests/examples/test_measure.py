import importlib

import pytest


@pytest.fixture
def page():
    return importlib.import_module("results_page")


def test_measurements_reach_the_page_and_the_plot(as_user, page, tmp_path):
    manual, picture = tmp_path / "examples.md", tmp_path / "plot.png"
    manual.write_text(f"before\n{page.START}\nstale\n{page.END}\nafter\n")

    def regenerate():
        import measure

        measure.more_ranks.EPOCHS = measure.miscounted_accuracy.EPOCHS = 1
        measure.miscounted_accuracy.RANKS = 2
        one_rank, _, _ = measure.over_seeds(measure.more_ranks, (), 1, range(2))
        scalings = [measure.scaling(2, range(2))]
        comparisons = [measure.comparison(*measure.FAULTS[0], range(2))]
        page.fill(manual, page.tables(one_rank, scalings, comparisons))
        page.plot(picture, one_rank, scalings)

    as_user(regenerate).finished()
    text = manual.read_text("utf-8")

    assert text.startswith("before\n") and text.endswith("after\n") and "stale" not in text
    assert "`unscaled-lr`" in text and "`unsynced-metric`" in text
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("fixed", "start"),
    [([90, 71, 82], "**"), ([90, 60, 73], "none measurable"), ([70, 51, 62], "the faulty run is better")],
)
def test_harm_is_claimed_only_beyond_the_noise_of_paired_seeds(page, fixed, start):
    assert page.harm([80, 60, 70], fixed).startswith(start)


def test_a_page_without_markers_is_refused(page, tmp_path):
    manual = tmp_path / "examples.md"
    manual.write_text("no markers")

    with pytest.raises(ValueError, match="lacks the markers"):
        page.fill(manual, "table")
