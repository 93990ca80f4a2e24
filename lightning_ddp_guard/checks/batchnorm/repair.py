"""Synchronises BatchNorm for the length of a fit."""

from functools import partial

from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm, revert
from lightning_ddp_guard.checks.batchnorm import layers
from lightning_ddp_guard.checks.batchnorm.rules import CONVERT, LossyBatchnormConversion, UnsyncedBatchnorm
from lightning_ddp_guard.compat import ddp
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.text import first_few, plural
from lightning_ddp_guard.runtime.check import BATCH, EPOCH_END, Check


class BatchNormRepair(Check):
    rules = (UnsyncedBatchnorm, LossyBatchnormConversion)
    is_repair = True

    def attach(self) -> None:
        run = self.run
        self._converted = {}
        if ddp.converts_batchnorm(run.trainer):
            lossy = list(layers.with_own_forward(run.module))
            on_cpu = run.trainer.strategy.root_device.type == "cpu"  # where torch's layer refuses to run
            if lossy and self.repairs(LossyBatchnormConversion):
                self._tell(LossyBatchnormConversion, lossy, "keep their own forward, and are synchronised")
            elif lossy or not (on_cpu and self.repairs(UnsyncedBatchnorm)):
                return
            ddp.cancel_batchnorm_conversion(run.trainer, run.patches)
        elif not self.repairs(UnsyncedBatchnorm):
            return
        for name, layer in layers.unsynced(run.module).items():
            if self.considers(UnsyncedBatchnorm, name):
                self._converted[name] = SyncBatchNorm.convert_sync_batchnorm(layer)
                run.patches.defer(partial(revert, layer))

    def observe(self, point: str) -> None:
        # A layer that stays in evaluation mode is not changed, so it is not spoken of.
        training = [name for name, layer in self._converted.items() if layer.training]
        if training and point in (BATCH, EPOCH_END) and self.repairs(UnsyncedBatchnorm):
            self._tell(UnsyncedBatchnorm, training, "take their statistics from all ranks")
            self._converted = {}

    def _tell(self, rule: type[Rule], names: list[str], what: str) -> None:
        message = f"BatchNorm layers now {what}; {plural(len(names), 'layer')}: {first_few(names)}."
        self.run.announce(rule.repair(names[0], message, fix=f"call {CONVERT}"))
