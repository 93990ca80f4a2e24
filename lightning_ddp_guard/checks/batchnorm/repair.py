"""Synchronises BatchNorm in the training step. The layers stay as they are: the tap lies on torch's base class."""

import torch

from lightning_ddp_guard.blocks.batchnorm import SynchronisedStatistics
from lightning_ddp_guard.checks.batchnorm import layers
from lightning_ddp_guard.checks.batchnorm.judges import GoOnAlone, LayerCall, SteadySites, Synchronise, TrustSites
from lightning_ddp_guard.checks.batchnorm.observe import BATCHES_FOR_THE_REPAIR, LayerSynchronised
from lightning_ddp_guard.checks.batchnorm.rules import CONVERT, LossyBatchnormConversion, UnsyncedBatchnorm
from lightning_ddp_guard.checks.batchnorm.sites import Sites, site_of
from lightning_ddp_guard.core.events import TrainingStep, WatchedBatchStarts
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.status import Wait
from lightning_ddp_guard.core.text import first_few, plural
from lightning_ddp_guard.engine.repair import Repair
from lightning_ddp_guard.taps import process_group
from lightning_ddp_guard.taps.layers import BatchNorm, is_recomputing
from lightning_ddp_guard.taps.patches import Call

BATCHES_ON_TRIAL = 16


class BatchNormRepair(Repair):
    """The ranks agree on each call of a layer in a round, until they have made it together so often that they trust it.

    Under `find_unused_parameters` ranks may take different paths at any time, so no call is ever trusted.
    """

    rules = (UnsyncedBatchnorm, LossyBatchnormConversion)
    among = "data"

    def obstacle(self) -> str:
        self._group = process_group.group_of(self.team)
        return "" if self._group else "the job has no process group of its data-parallel ranks alone"

    def apply(self) -> None:
        if not self._takes_over():
            return
        self._layers: dict[int, tuple[int, str, BatchNorm]] = {}  # with their positions and names
        self._sites = Sites()
        self._in_step = self._tapped = self._told = self._peers_are_elsewhere = False
        self._in_this_step: set[int] = set()
        self._ever: dict[str, None] = {}
        self._answer: Message | Memo | None = None
        self.listen(WatchedBatchStarts, self._review)
        self.listen(TrainingStep, self._step, self.collective_taps)

    def _takes_over(self) -> bool:
        trainer, wanted = self.job.trainer, self.settings.repairs(UnsyncedBatchnorm)
        if trainer is None or not trainer.converts_batchnorm:
            return wanted
        lossy = list(layers.with_own_forward(self.job.model))
        if lossy and self.settings.repairs(LossyBatchnormConversion):
            self._tell(LossyBatchnormConversion, lossy, "keep their own forward, and are synchronised")
        elif lossy or not (wanted and self.job.device.type == "cpu"):  # where torch's layer refuses to run
            return False
        self.taps.defer(self.controls.cancel_batchnorm_conversion())
        return True

    def _review(self, _: WatchedBatchStarts) -> None:
        found = enumerate(layers.unsynced(self.job.model).items())
        ignored = self.settings.options.ignores
        self._layers = {
            id(layer): (position, name, layer)
            for position, (name, layer) in found
            if not layers.claims_to_sync(layer)
            if ignored(UnsyncedBatchnorm.id) or not ignored(UnsyncedBatchnorm.id, name)
        }
        if self._layers and not self._tapped:
            self._tapped = True
            self.collective_taps.instead(BatchNorm, "__call__", self._run_layer)
        training = any(layer.training for _, _, layer in self._layers.values())
        if training and not self._ever and self.progress.count >= BATCHES_FOR_THE_REPAIR:
            reason = "no layer ran in the training step of all ranks together, outside a script or a full graph"
            self.decline(UnsyncedBatchnorm, reason)
        same_paths = not getattr(self.job.ddp, "find_unused_parameters", False)
        if self._tapped and same_paths and self.progress.count >= BATCHES_ON_TRIAL:
            self.meet("batchnorm-sites", SteadySites(self._sites.steady()), wait=Wait.WHILE_THEY_WORK)

    def _step(self, step: TrainingStep) -> None:
        self._in_step = not step.done
        if self._in_step:
            self._in_this_step, self._peers_are_elsewhere = set(), False
        elif self._ever and not self._told and self.settings.repairs(UnsyncedBatchnorm):
            self._told = True
            self._tell(UnsyncedBatchnorm, list(self._ever), "take their statistics from all ranks in the training step")

    def _run_layer(self, call: Call, layer: BatchNorm, /, *args: object, **kwargs: object) -> object:
        if not (layer.training and id(layer) in self._layers and self._all_ranks_run(layer)):
            return call(layer, *args, **kwargs)
        with SynchronisedStatistics(self._group):
            return call(layer, *args, **kwargs)

    def _all_ranks_run(self, layer: BatchNorm) -> bool:
        if is_recomputing():
            return id(layer) in self._in_this_step
        if not self._in_step or torch.jit.is_tracing():
            return False
        position, name, _ = self._layers[id(layer)]
        site = site_of(name)
        if site not in self._sites.trusted and not self.taps.contain(self._agree)(site, position):
            return False
        self._in_this_step.add(id(layer))
        if name not in self._ever:
            self._ever[name] = None
            self.publish(LayerSynchronised(name))
        return True

    def _agree(self, site: str, position: int) -> bool:
        if self._sites.is_given_up(site):
            return False
        self._answer, call = None, LayerCall(site, torch.is_grad_enabled(), position)
        while not self._peers_are_elsewhere and self._answer not in (Synchronise(site), GoOnAlone(site)):
            self._answer = None
            met = self.meet("batchnorm-call", call, wait=Wait.WHILE_THEY_WORK)
            if not met or self._answer is None or self.taps.account.silenced:
                self._answer, self._peers_are_elsewhere = None, True
        self._sites.note(site, together := self._answer == Synchronise(site))
        return together

    def hear(self, message: Message | Memo) -> None:
        self._answer = message
        if isinstance(message, TrustSites):
            self._sites.trusted.update(message.sites)

    def _tell(self, rule: type[Rule], names: list[str], what: str) -> None:
        message = f"BatchNorm layers now {what}; {plural(len(names), 'layer')}: {first_few(names)}."
        self.announce(rule.repair(names[0], message, fix=self.settings.words.in_the_group(f"call {CONVERT}")))
