"""The stages of one process group. The first watches for hangs alone; each wrap by DDP begins one with every check."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import torch.distributed as dist

from lightning_ddp_guard.checks.families import FAMILIES
from lightning_ddp_guard.checks.hangs.rules import StalledRank
from lightning_ddp_guard.core.options import Options
from lightning_ddp_guard.core.rule import RULES
from lightning_ddp_guard.engine.plan import Plan
from lightning_ddp_guard.frameworks.loop.driver import LoopDriver
from lightning_ddp_guard.frameworks.loop.job import LoopJob
from lightning_ddp_guard.report import run
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.report.live import LiveReport
from lightning_ddp_guard.taps.patches import replaced
from lightning_ddp_guard.taps.tap import Account


class Stages:
    _document: ClassVar[Report | None] = None  # one report covers every group that this process makes

    def __init__(self, plan: Callable[[], Plan], account: Account) -> None:
        self._plan, self._account = plan, account
        if Stages._document is None:
            Stages._document = run.new_report(1)
            Stages._document.sections["run"]["stages"] = ["fit"]
        Stages._document.world_size = dist.get_world_size()
        self.report = LiveReport(Stages._document, plan().options.report_dir or "", speaks=dist.get_rank() == 0)
        self.current: LoopDriver | None = None

    def begin_setup(self, job: LoopJob, barrier: Callable[[], object]) -> None:
        self.begin(job, barrier, _for_hangs_alone(self._plan()))
        self.excuse("no training step was seen")

    def excuse(self, reason: str) -> None:
        """The rules that a stage for hangs leaves out."""
        others = (rule for rule in RULES.values() if rule.family in FAMILIES.keys() - {StalledRank.family})
        needs = "it needs a Lightning Trainer"
        self.report.enter((), [(rule.id, "skipped", needs if rule.needs_trainer else reason) for rule in others])

    def begin(self, job: LoopJob, barrier: Callable[[], object], plan: Plan | None = None) -> LoopDriver:
        """The stage before this one goes on watching until `barrier` has brought the ranks together."""
        driver = LoopDriver(job, plan or self._plan(), self.report)
        try:
            barrier()
        except BaseException:
            driver.stage.abandon()
            raise
        self.close(writes=False)
        self.current, self._account.meter = driver, driver.stage.cost.meter
        document = self.report.document
        document.checks = {rule: check for rule, check in document.checks.items() if check["status"] != "skipped"}
        driver.stage.taps.contain(driver.stage.begin)(writes=plan is None)
        return driver

    def close(self, writes: bool = True) -> None:
        """Without `writes`, a stage that has not trained leaves no report."""
        if (driver := self.current) is not None:
            with replaced(self.report, "speaks", self.report.speaks and (writes or driver.stage.loop.has_run)):
                driver.stage.close()
        self.current = None


def _for_hangs_alone(plan: Plan) -> Plan:
    """Before training, it is usual for the ranks to wait long for one that downloads or prepares the data."""

    def patient(options: Options) -> Options:
        return options if options.on_hang == "abort" else replace(options, ignore=(*options.ignore, StalledRank.id))

    family, settings = plan.families[StalledRank.family]
    return Plan(plan.options, {StalledRank.family: (family, replace(settings, options=patient(settings.options)))})
