"""The run's length against its schedule and its window, and its size against what was asked for."""

import math
from typing import Any

from lightning_ddp_guard.checks.scaling import curves, rules
from lightning_ddp_guard.checks.scaling.rules import (
    ScheduleLengthMismatch,
    ShortAccumulationWindow,
    WrongWorldSize,
)
from lightning_ddp_guard.compat import loops, schedulers
from lightning_ddp_guard.runtime.check import (
    BATCH,
    DATA_READY,
    EPOCH_END,
    SETUP,
    Check,
    Judgement,
    Passed,
    Skipped,
)

BATCHES_TO_LEARN_THE_PACE = 4  # at which manual optimization steps its schedulers


class WorldSize(Check):
    rules = (WrongWorldSize,)
    stages = ("fit", "validate", "test", "predict")
    runs_alone = True

    def observe(self, point: str) -> bool | None:
        return point == SETUP or None

    def judge(self, point: str, records: list[bool]) -> Judgement:
        trainer = self.run.trainer
        shards = (getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas", 1)
        if len(records) < shards:
            yield rules.wrong_world_size(len(records), trainer.num_devices, trainer.num_nodes)
        else:
            yield Passed(WrongWorldSize)


class RunLengths(Check):
    rules = (ScheduleLengthMismatch, ShortAccumulationWindow)
    no_evidence = "the run's length is not known"

    def attach(self) -> None:
        self._judged: set[str] = set()  # on rank 0
        self._first_steps: list[int] = []

    def observe(self, point: str) -> bool | None:
        return point in (DATA_READY, BATCH, EPOCH_END) or None

    def judge(self, point: str, records: list[bool]) -> Judgement:
        run, trainer = self.run, self.run.trainer
        batches = trainer.num_training_batches
        if point == EPOCH_END and trainer.is_last_batch:
            batches = min(batches, trainer.fit_loop.epoch_loop.batch_idx + 1)
        if math.isfinite(batches) and "window" not in self._judged:
            self._judged.add("window")
            window = trainer.accumulate_grad_batches
            yield (
                rules.short_window(batches, window, self._limited())
                if batches % window
                else Passed(ShortAccumulationWindow)
            )
        steps = [getattr(config.scheduler, "last_epoch", 0) for config in trainer.lr_scheduler_configs]
        self._first_steps = self._first_steps or steps
        paced = run.module.automatic_optimization or (point == BATCH and run.count >= BATCHES_TO_LEARN_THE_PACE)
        if paced and "schedule" not in self._judged:
            self._judged.add("schedule")
            yield from self._judge_schedules([now - first for now, first in zip(steps, self._first_steps)])

    def _limited(self) -> bool:
        limit = self.run.trainer.limit_train_batches
        return isinstance(limit, int) or limit != 1.0

    def _judge_schedules(self, advanced: list[int]) -> Judgement:
        run, trainer = self.run, self.run.trainer
        if (self._limited() and trainer.max_steps < 0) or trainer.fast_dev_run:
            yield Skipped(ScheduleLengthMismatch, "the epoch is cut by limit_train_batches")
            return
        yield Skipped(ScheduleLengthMismatch, "no schedule with a known length steps with the optimizer")
        for config, steps_so_far in zip(trainer.lr_scheduler_configs, advanced):
            steps = self._steps_of(config, steps_so_far)
            if 1 < steps < math.inf and (curve := schedulers.curve_of(config.scheduler)):
                sizes = {run.world_size, run.world_size * trainer.accumulate_grad_batches}
                length = curves.decay_length(curves.height_of(curve), int(1.5 * max(sizes) * steps))
                # A resumed run may have been given more epochs on purpose.
                ratios = [*sizes, *(1 / size for size in sizes if run.resumed is None)]
                if length and any(curves.is_about(length / steps, ratio) for ratio in ratios):
                    yield rules.schedule_length(type(config.scheduler).__name__, length, round(steps), run.world_size)
                else:
                    yield Passed(ScheduleLengthMismatch)

    def _steps_of(self, config: Any, steps_so_far: int) -> float:
        """How often the run will step this scheduler; 0 for one that steps by epoch."""
        run = self.run
        if run.module.automatic_optimization:
            return loops.planned_steps(run.trainer) / config.frequency if config.interval == "step" else 0
        in_first_epoch = run.position.batch + 1 == run.count
        pace = steps_so_far / run.count if in_first_epoch and steps_so_far > 1 else 0
        return loops.planned_steps(run.trainer) * pace if pace and run.trainer.max_steps < 0 else 0
