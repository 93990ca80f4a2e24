"""Notes the size of the batches, and the peak learning rates."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torch.optim import Optimizer

from lightning_ddp_guard.checks.scaling import peaks
from lightning_ddp_guard.checks.scaling.judges.rates import GlobalBatch, Peak, Rates
from lightning_ddp_guard.checks.scaling.peaks import Peaks
from lightning_ddp_guard.checks.scaling.reference import Reference, is_adaptive
from lightning_ddp_guard.checks.scaling.rules import UnscaledLr
from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.events import Event, Point
from lightning_ddp_guard.core.job import Scheduled, uses_manual_optimization
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.core.text import plural
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import loaders

SIZES_TO_AVERAGE = 4  # where no loader declares its batch size and the sizes vary
_POINTS = (Point.FIRST_BATCH, Point.BATCH, Point.EPOCH_END, Point.FIT_END)


class RatesMeasured(Event):
    """The repair gets the first record, in place of the judge."""

    rates: Rates


class RatesScaled(Event):
    factors: Mapping[int, float]


class PeakSoFar(Event):
    rate: float  # of the first optimizer


class LearningRates(Observer):
    rules = (UnscaledLr,)
    among = "data"
    no_evidence = "the batch size or the peak learning rate could not be told"
    runs_alone = True
    concerns = "optimizers"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._reference = self.settings.own(Reference)
        self._configured: dict[Optimizer, list[float]] = {}
        self._peaks: dict[Optimizer, Peaks] = {}
        self._sizes: list[Sequence[int]] = []
        self._window = 0  # batches in the first optimizer step, under manual optimization
        self._batch: float | None = None
        self._settled = False
        self._awaits_repair = self._reference is not None and self.settings.repairs(UnscaledLr)
        self._each_step = self.taps.nested()
        self.listen(events.ModelWrapped, self._model_wrapped)
        self.listen(events.TrainingStarts, self._training_starts)
        self.listen(events.WatchedBatchStarts, self._watch)
        self.listen(events.OptimizerSteps, self._optimizer_steps, self._each_step)
        self.listen(events.StateIsSaved, self._save)
        self.listen(RatesScaled, self._rates_scaled)

    def _model_wrapped(self, _: events.ModelWrapped) -> None:
        self._configured = {optimizer: peaks.current_rates(optimizer) for optimizer in self.job.optimizers}

    def _training_starts(self, _: events.TrainingStarts) -> None:
        job, saved = self.job, (self.job.resumed or {}).get("peak_rates", [])
        if self._reference and len(self._reference.rates) not in (1, len(job.optimizers)):
            count = len(self._reference.rates)
            raise Unavailable(f"reference_lr has {count} values, for {plural(len(job.optimizers), 'optimizer')}")
        scheduled: dict[Optimizer, list[Scheduled]] = defaultdict(list)
        for entry in job.schedulers:
            scheduled[entry.scheduler.optimizer].append(entry)
        for index, optimizer in enumerate(job.optimizers):
            highest = saved[index] if index < len(saved) else []
            earlier, manual = highest or self._configured.get(optimizer, []), not job.automatic_optimization
            self._peaks[optimizer] = Peaks(optimizer, scheduled[optimizer], earlier, job.resumed is not None, manual)
            self._peaks[optimizer].resume_from(highest)
            if job.trainer is None:
                self._peaks[optimizer].doubt_the_first_rates()
        if self.rank == 0:  # its peaks are the ones that are judged and saved
            peaks.foresee(job, list(self._peaks.values()))

    def _watch(self, _: events.WatchedBatchStarts) -> None:
        if self.progress.count > 1 and not self.in_short_batch and len(self._sizes) < 16:
            self._sizes.append(self.progress.batch_sizes)

    def _optimizer_steps(self, step: events.OptimizerSteps) -> None:
        self._window = self._window or self.progress.count
        if self.rank == 0 and (found := self._peaks.get(step.optimizer)):
            found.note_step(self.progress.watching)

    def _save(self, saved: events.StateIsSaved) -> None:
        if self._batch is not None:
            saved.state.update({"global_batch": self._batch, "peak_rates": [p.values for p in self._peaks.values()]})

    def _rates_scaled(self, scaled: RatesScaled) -> None:
        self._awaits_repair, listed = False, list(self._peaks.values())
        for index, factor in scaled.factors.items():
            listed[index].note_scaled(factor)

    def observe(self, point: Point) -> Iterator[Rates]:
        if point is Point.FIRST_BATCH:
            self._sizes = [self.progress.batch_sizes]
        if self._peaks and self.rank == 0:
            self.publish(PeakSoFar(max(next(iter(self._peaks.values())).values, default=0.0)))
        if self._settled or not self._peaks or point not in _POINTS or not (rates := self._measure(point)):
            return
        if self._awaits_repair:
            self.publish(RatesMeasured(rates))
        else:
            yield rates

    def _measure(self, point: Point) -> Rates | None:
        job, manual, known = self.job, uses_manual_optimization(self.job), list(filter(None, self._sizes))
        sizes = [entry for entry in known if len(entry) == len(known[0])]
        steady = self._is_declared() or (len(sizes) > 1 and all(entry == sizes[0] for entry in sizes))
        enough = steady or len(sizes) >= SIZES_TO_AVERAGE or point in (Point.EPOCH_END, Point.FIT_END)
        knows_window = bool(self._window) if manual else job.limits.accumulation_is_known
        if not sizes or not enough or not knows_window:
            return None
        return Rates(
            [sum(column) / len(sizes) for column in zip(*sizes)],
            self._window if manual else job.limits.accumulation,
            [self._peak(found, point) for found in self._peaks.values()] if self.rank == 0 else [],
            steady,
            manual,
            before_first_step=point is Point.FIRST_BATCH,
            resumed_at=self._resumed_at(),
        )

    def _peak(self, found: Peaks, point: Point) -> Peak:
        by_hand = found.by_hand or (point is Point.FIRST_BATCH and found.has_moved())
        return Peak(found.values, is_adaptive(found.optimizer), found.is_final(point is Point.FIT_END), by_hand)

    def _resumed_at(self) -> tuple[float, float] | None:
        saved = self.job.resumed or {}
        batch, rates = saved.get("global_batch"), saved.get("peak_rates")
        return (batch, max(rates[0])) if batch and rates else None

    def _is_declared(self) -> bool:
        try:
            return list(map(loaders.declared_batch_size, self.job.training_loaders())) == self.progress.batch_sizes
        except Unavailable:
            return False

    def hear(self, message: Message | Memo) -> None:
        if isinstance(message, GlobalBatch):
            self._batch, self._settled = message.samples, message.settled
            if self._settled and not (self.rank == 0 and any(found.by_hand for found in self._peaks.values())):
                self._each_step.remove()
