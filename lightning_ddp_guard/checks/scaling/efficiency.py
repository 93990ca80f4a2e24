"""Measures each rank's own gradient norm, and the norm of the average, on audited steps."""

from collections.abc import Iterator

from torch import Tensor, nn

from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm
from lightning_ddp_guard.checks.scaling.judges.efficiency import EarlierNorms, GradientNorms
from lightning_ddp_guard.checks.scaling.rates import PeakSoFar
from lightning_ddp_guard.checks.scaling.reference import is_adaptive
from lightning_ddp_guard.checks.scaling.rules import ScalingEfficiency
from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.job import uses_manual_optimization
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import autograd, ddp
from lightning_ddp_guard.taps.collectives import Collective, tap_collectives
from lightning_ddp_guard.taps.tap import Taps

MAX_HELD_BYTES = 16 << 20  # of gradients that DDP would free, having copied them into its buckets


class GradientNoise(Observer):
    rules = (ScalingEfficiency,)
    among = "data"
    no_evidence = "too few samples: no step was measured"
    needs_replicas = reads_weights = True
    concerns = "optimizers"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._unread: list[Tensor] = []  # this rank's own gradients, until DDP writes the average over them
        self._unread_bytes = 0
        self._local: list[Tensor] = []
        self._measured: tuple[Tensor, Tensor, float] | None = None
        self._synced = 0  # backward passes since the last optimizer step
        self._stepped_at = self._window = 0
        self._past, self._peak = EarlierNorms(), 0.0
        self._backward_taps = self.batch_taps.nested()
        self.listen(PeakSoFar, self._note_peak)
        self.listen(events.ModelWrapped, self._model_wrapped)
        self.listen(events.WatchedBatchStarts, self._watch)
        if not self.job.automatic_optimization:  # then a step's passes may lie in several batches
            self._count_passes(self.taps)

    def _note_peak(self, peak: PeakSoFar) -> None:
        self._peak = peak.rate

    def _model_wrapped(self, _: events.ModelWrapped) -> None:
        job, ignored = self.job, ddp.ignored_names(self.job.model)
        if job.topology.is_sharded:
            raise Unavailable("a rank's own gradient is never whole where the model is sharded")
        if len(job.optimizers) != 1:
            raise Unavailable("it needs exactly one optimizer")
        if job.uses_local_sgd or ddp.has_comm_hook(job.ddp):
            raise Unavailable("gradients are not plainly averaged")
        if any(isinstance(module, nn.SyncBatchNorm | SyncBatchNorm) for module in job.model.modules()):
            raise Unavailable("synchronised BatchNorm couples the ranks' gradients")
        self._reduced = [p for name, p in job.model.named_parameters() if p.requires_grad and name not in ignored]
        if any(type(parameter) is not nn.Parameter for parameter in self._reduced):
            raise Unavailable("some parameters are no plain tensors")
        self._in_buckets = bool(getattr(job.ddp, "gradient_as_bucket_view", False))

    def _count_passes(self, taps: Taps) -> None:
        self.listen(events.BackwardStarts, self._backward_starts, taps)
        self.listen(events.OptimizerSteps, self._optimizer_steps, taps)

    def _watch(self, _: events.WatchedBatchStarts) -> None:
        if self.job.automatic_optimization:
            self._count_passes(self.batch_taps)

    def _backward_starts(self, backward: events.BackwardStarts) -> None:
        self._synced += backward.synced
        # A second synced pass adds to gradients that are averaged already. A static graph's first is reduced late.
        usable = self._synced == 1 and not (self._stepped_at == 0 and getattr(self.job.ddp, "static_graph", False))
        if backward.synced and usable and self.progress.watching and not self.in_short_batch:
            self._unread, self._local, self._measured, taps = [], [], None, self._backward_taps
            tap_collectives(taps, self._note_collective)
            self.listen(events.BackwardEnds, self._backward_ends, taps)
            self._read_at_the_end = taps.add(self._read)
            note = taps.add(self._note_gradient)
            for parameter in self._reduced:
                if parameter.requires_grad:  # this hook runs after accumulation and before DDP's
                    taps.defer(parameter.register_post_accumulate_grad_hook(note).remove)

    def _note_collective(self, call: Collective) -> None:
        if call.given is not None and call.given.numel() > 1:
            raise Unavailable("a collective in the backward pass couples the ranks' gradients")

    def _note_gradient(self, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is None:
            return
        self._unread.append(gradient)
        self._unread_bytes += gradient.numel() * gradient.element_size()
        # One that is sparse, or already lies in a bucket, is reduced in place from now on.
        if gradient.is_sparse or (
            self._in_buckets and (self._unread_bytes > MAX_HELD_BYTES or ddp.is_in_a_bucket(gradient))
        ):
            self._read()
        else:
            autograd.when_backward_ends(self._read_at_the_end)

    def _read(self) -> None:
        unread, self._unread, self._unread_bytes = self._unread, [], 0
        if unread:
            try:
                self._local.append(autograd.squared_norm(unread))
            except Exception:  # out of memory: a norm of the rest alone would be wrong
                self._backward_taps.remove()
                raise

    def _backward_ends(self, _: events.BackwardEnds) -> None:
        self._backward_taps.remove()
        local, self._local = self._local, []
        if local and (averaged := [p.grad for p in self._reduced if p.grad is not None]):
            scale = self.job.scaler.get_scale() if self.job.scaler else 1.0
            total = sum((part.to(local[0].device) for part in local[1:]), local[0])
            self._measured = total, autograd.squared_norm(averaged), scale

    def _optimizer_steps(self, _: events.OptimizerSteps) -> None:
        if self._synced > 1:
            self._measured = None
        self._synced, self._window = 0, self.progress.count - self._stepped_at
        self._stepped_at = self.progress.count

    def observe(self, point: Point) -> Iterator[GradientNorms]:
        if point is Point.BATCH and self._measured is not None and not self._synced:
            (local, averaged, scale), self._measured, job = self._measured, None, self.job
            window = max(self._window, 1) if uses_manual_optimization(job) else job.limits.accumulation
            batch, adaptive = (sum(self.progress.batch_sizes) or 1) * window, is_adaptive(job.optimizers[0])
            norms = float(local) / scale**2, float(averaged) / scale**2
            yield GradientNorms(*norms, batch, adaptive, self._past, self._peak)

    def hear(self, message: Message | Memo) -> None:
        if isinstance(message, EarlierNorms):
            self._past = message
