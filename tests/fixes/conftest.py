"""Each test here applies a fix as it is printed, and sees both the finding and the harm go."""

import pytest
from support.ranks import source_at


@pytest.fixture
def prove(launch):
    def prove(rule, job, printed, is_right=None, at=None, ranks=2, fixed_ranks=None):
        """`job(fixed)` runs on each rank, and `is_right` judges what the ranks return.

        Without `is_right` the harm is that the job cannot finish. `at` is code that the finding must point to.
        """
        faulty = launch(lambda: job(False), ranks, env={"DDP_GUARD_FAIL_ON": "never"} if is_right else {})
        finding = faulty.finding(rule)
        assert printed in finding["fix"] and not finding["caused_by"]
        assert at is None or at in source_at(finding)
        if is_right:
            assert not is_right(faulty.finished().results)
        else:
            assert all(error or code for error, code in zip(faulty.errors, faulty.exit_codes))
        fixed = launch(lambda: job(True), ranks=fixed_ranks or ranks).quiet()
        assert not fixed.findings(rule) and (is_right is None or is_right(fixed.results))

    return prove


@pytest.fixture
def like_one_process(launch):
    def like_one_process(job):
        """A judge of results: whether every rank's is what `job()` gives in one process."""
        alone = launch(job, ranks=1).finished().results[0]
        return lambda results: all(result == pytest.approx(alone, abs=1e-5) for result in results)

    return like_one_process
