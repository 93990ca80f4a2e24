"""Scales the learning rates to the global batch, once."""

from collections.abc import Iterator

from lightning_ddp_guard.checks.scaling.judges.rates import Rates, RatesToMend, ScaleRates
from lightning_ddp_guard.checks.scaling.rates import RatesMeasured, RatesScaled
from lightning_ddp_guard.checks.scaling.rules import UnscaledLr
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.engine.repair import Repair
from lightning_ddp_guard.taps import schedulers


class RateRepair(Repair):
    rules = (UnscaledLr,)
    among = "data"
    runs_alone = True
    _measured: Rates | None = None

    def apply(self) -> None:
        self.listen(RatesMeasured, self._note)

    def _note(self, measured: RatesMeasured) -> None:
        self._measured = measured.rates

    def observe(self, point: Point) -> Iterator[RatesToMend]:
        if self._measured:
            yield RatesToMend(self._measured)
            self._measured = None

    def hear(self, message: Message | Memo) -> None:
        if isinstance(message, ScaleRates):
            all_schedulers = [entry.scheduler for entry in self.job.schedulers]
            for index, factor in message.factors.items():
                optimizer = self.job.optimizers[index]
                schedulers.scale_rates(optimizer, [s for s in all_schedulers if s.optimizer is optimizer], factor)
            self.publish(RatesScaled(message.factors))
