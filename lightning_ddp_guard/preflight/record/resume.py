"""The first steps of the epoch that follows a checkpoint: in the run that wrote it, and in one that resumes from it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NoReturn, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_ddp_guard.checks.sampling import chain, epoch_repair
from lightning_ddp_guard.checks.sampling.tracker import first_batch_of_a_stream
from lightning_ddp_guard.core.text import looks_secret
from lightning_ddp_guard.frameworks.trainer import parity as internals
from lightning_ddp_guard.frameworks.trainer.controls import TrainerControls
from lightning_ddp_guard.frameworks.trainer.job import TrainerJob
from lightning_ddp_guard.frameworks.trainer.namespaces import Callback, LightningModule, Trainer
from lightning_ddp_guard.preflight.record import state
from lightning_ddp_guard.preflight.record.batches import tensors_in
from lightning_ddp_guard.preflight.record.rehearsals import Continuation, Held, Kind, RehearsalSpec
from lightning_ddp_guard.preflight.record.sharding import whole
from lightning_ddp_guard.preflight.record.store import DiskStore, digest, pack, try_to_pack
from lightning_ddp_guard.taps import fingerprint, loaders, randomness, source
from lightning_ddp_guard.taps.loaders import IndexTaps, Loader
from lightning_ddp_guard.taps.patches import Call, private
from lightning_ddp_guard.taps.tap import strict_taps

STEPS = 2
MAX_LOCATED = 16
MAX_KEPT_BYTES = 16 << 20  # of one value that a later run may have to put back
_CPU = torch.device("cpu")


class ContinuationRecorder(Callback):
    """A resumed run gets the unbroken one's random streams and batches, so that what still differs is the job's own."""

    def __init__(self, spec: RehearsalSpec, finish: Callable[[], NoReturn]) -> None:
        self._spec, self._finish, self._store = spec, finish, DiskStore(spec.store)
        self._unbroken = spec.rehearsal.unbroken[spec.rank] if spec.rehearsal.unbroken else None
        self.seen, self.is_complete = Continuation(), False
        self._is_next = self._unbroken is not None
        self._is_on, self._batches = False, 0

    def attach(self, trainer: Trainer) -> None:
        self._trainer, taps = trainer, strict_taps()
        self._indices = IndexTaps(taps)
        internals.callbacks_of(trainer).insert(0, self)
        if self._unbroken is None:
            internals.after_each_epoch(trainer, self._save)
        taps.before(DataLoader, "__iter__", self._iterates)
        taps.after(private(trainer, "fit_loop.epoch_loop"), "on_run_start", self._iterator_is_due)
        taps.instead(trainer.strategy, "batch_to_device", self._delivers)

    def _save(self) -> None:
        if not self.seen.checkpoint:
            self._is_next, self.seen.checkpoint = True, str(self._spec.folder / "resume.ckpt")
            self._trainer.save_checkpoint(self.seen.checkpoint)

    def _sync_streams(self, point: str) -> None:
        if self._unbroken is None:
            self.seen.streams[point] = self._store.put(pack(randomness.states(_CPU)))
        elif key := self._unbroken.streams.get(point):
            randomness.restore(cast(randomness.States, self._store.get(key)), _CPU)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_on, self._is_next = self._is_next, False
        if self._is_on:
            self._job = TrainerJob(trainer)
            self._sync_streams("epoch")

    def _iterator_is_due(self, *_: object, **__: object) -> None:
        """On a resume, Lightning has made it before it sets the epoch."""
        if self._is_on:
            live = self._job.training_loaders()
            early = (
                each for each in live if getattr(each, "num_workers", 0) and chain.takes_epoch(chain.shuffler(each))
            )
            self.seen.replays_an_epoch = any(True for _ in early)
            if self._unbroken:
                epoch_repair.restart(live, TrainerControls(self._trainer))

    def _position(self, loader: object) -> int | None:
        live = self._job.training_loaders() if self._is_on else ()
        return next((position for position, each in enumerate(live) if each is loader), None)

    def _iterates(self, loader: Loader) -> None:
        self._indices.follow(loader, self._draw)
        if (position := self._position(loader)) is not None and not self._batches:
            self._sync_streams(f"loader {position}")

    def _draw(self, loader: Loader, batches: Iterable[object]) -> Iterator[object]:
        for count, indices in enumerate(batches):
            if not count and (position := self._position(loader)) is not None:
                self.seen.order[position] = digest(try_to_pack(indices) or b"")
            yield indices

    def _delivers(self, move: Call, /, batch: object, *args: object, **kwargs: object) -> object:
        if not (self._is_on and self._trainer.training and internals.is_moving_a_batch(self._trainer)):
            return move(batch, *args, **kwargs)
        if not self._batches:
            for position, (loader, part) in enumerate(
                zip(self._job.training_loaders(), self._job.split_by_loader(batch))
            ):
                if not loaders.is_indexed(loader) and not getattr(loader, "persistent_workers", False):
                    self.seen.order[position] = first_batch_of_a_stream(part)
        moved = move(batch, *args, **kwargs)
        if self._unbroken is None:
            self.seen.batches.append(self._store.put(packed) if (packed := try_to_pack(moved)) else "")
        key = self._unbroken.batches[self._batches :][:1] if self._unbroken else []
        return self._store.get(key[0]) if key and key[0] else moved

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        if self._is_on:
            self._sync_streams(f"batch {self._batches}")
            self._streams = randomness.digests(_CPU)
            if not self._batches:
                self._put_back(self._spec.rehearsal.put_back)
                self.seen.before = self._held(keep=self._unbroken is None)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._is_on:
            self.seen.losses.append(float(whole(loss).detach().double().sum()))
            self.seen.draws |= self._streams != randomness.digests(_CPU)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer, *_: object, **__: object
    ) -> None:
        if self._is_on:
            self.seen.rates += [float(group.get("lr") or 0) for group in optimizer.param_groups]

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        self._batches += self._is_on
        if self._is_on and (self._batches >= STEPS * trainer.accumulate_grad_batches or trainer.is_last_batch):
            self._is_on, self.is_complete, self.seen.after = False, True, self._held(keep=False)
            self.seen.on_plateau = any(scheduled.on_plateau for scheduled in self._job.schedulers)
            self.seen.lines = {"rates": self._job.line_of("optimizers"), "order": self._job.line_of("training loaders")}
            if self._unbroken:
                self._locate(self._unbroken)
                self._finish()

    def _held(self, keep: bool) -> dict[str, Held]:
        trainer, found = self._trainer, {}
        trained = [
            tensor for optimizer in trainer.optimizers for group in optimizer.param_groups for tensor in group["params"]
        ]
        ids, shapes = set(map(id, trained)), {tensor.shape for tensor in trained if tensor.dim() > 1}
        for name, slot in state.slots(trainer).items():
            value = slot.value.get_state() if isinstance(slot.value, torch._C.Generator) else slot.value
            tensors = list(tensors_in(value))
            is_large = isinstance(value, nn.Parameter) or sum(tensor.nbytes for tensor in tensors) > MAX_KEPT_BYTES
            packed = b"" if is_large else try_to_pack(value) or b""
            key = self._store.put(packed) if keep and packed else digest(packed) if packed else ""
            kind: Kind = "generator" if isinstance(slot.value, state.GENERATORS) else "other"
            if id(value) in ids:
                kind = "trained"
            elif any(tensor.shape in shapes and id(tensor) not in ids for tensor in tensors):
                kind = "like the weights"
            shown = f"{value:.6g}" if type(value) in (int, float) and not looks_secret(name) else ""
            found[name] = Held(key or fingerprint.combine(fingerprint.digests(tensors)), kind, shown, bool(packed))
        for number, optimizer in enumerate(trainer.optimizers):
            tensors = [tensor for entries in optimizer.state.values() for tensor in tensors_in(entries)]
            found[f"the state of optimizer {number}"] = Held(
                fingerprint.combine(sorted(fingerprint.digests(tensors))), "trained"
            )
        return found

    def _put_back(self, names: frozenset[str]) -> None:
        """Those, and the job's own random generators."""
        before, live = self._unbroken.before if self._unbroken else {}, state.slots(self._trainer)
        for name, held in before.items():
            if not (held.can_be_put_back and (held.kind == "generator" or name in names)):
                continue
            value = self._store.get(held.digest)
            if (slot := live.get(name)) is None:  # it is made on first use
                owner, _, key = name.rpartition(".")
                with suppress(AttributeError):
                    setattr(self._trainer.lightning_module.get_submodule(owner), key, value)
            elif isinstance(slot.value, torch._C.Generator):
                slot.value.set_state(cast(Tensor, value))
            else:
                slot.holder[slot.key] = value

    def _locate(self, unbroken: Continuation) -> None:
        model, helpers = self._trainer.lightning_module, self._job.helpers
        differing = [
            name for name, held in unbroken.before.items() if held.digest != self.seen.before.get(name, Held("")).digest
        ]
        for name in differing[:MAX_LOCATED]:
            owner, _, attribute = name.partition(".")
            methods = (m for helper in helpers if type(helper).__name__ == owner for m in source.methods(helper))
            in_a_helper = source.first(methods, partial(source.writes, attribute=attribute.partition(".")[0]))
            self.seen.lines[name] = in_a_helper or source.creation(model, name) or source.later_write(model, name)
