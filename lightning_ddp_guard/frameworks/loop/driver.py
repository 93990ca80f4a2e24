"""One stage of a plain loop: what the engine asks of a driver."""

import os
from collections.abc import Sequence
from typing import cast

from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.job import Controls
from lightning_ddp_guard.engine.plan import Plan
from lightning_ddp_guard.engine.stage import GuardedStage
from lightning_ddp_guard.frameworks.loop.job import LoopJob
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.report.live import LiveReport
from lightning_ddp_guard.taps.tap import Taps

_PUBLISHED = (events.LoaderPrepared, events.BatchDelivered, events.TrainingStep, events.BatchIsAwaited)
_NEVER_HAPPEN = (events.StopRequested,)


class LoopDriver:
    controls = cast(Controls, None)  # only repairs use them, and none runs here

    def __init__(self, job: LoopJob, plan: Plan, report: LiveReport) -> None:
        self.job = job
        self.stage = GuardedStage(self, plan, report)

    def provide(self, kind: type[events.OnRequest], taps: Taps) -> None:
        if kind not in (*_PUBLISHED, *_NEVER_HAPPEN):
            raise Unavailable("it needs a Lightning Trainer")

    def default_report_folder(self) -> str:
        return os.path.abspath("ddp_guard")

    def tell_loggers(self, report: Report, news: Sequence[Finding]) -> None:
        """The loop's loggers are not known."""

    def kill_other_ranks(self) -> None:
        """Each rank's own watchdog ends it."""
