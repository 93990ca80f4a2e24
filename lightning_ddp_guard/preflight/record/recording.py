"""What is noted of each optimizer step, in the same way in any loop, on the ranks and in the one process."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm
from lightning_ddp_guard.core.job import Backward
from lightning_ddp_guard.frameworks import layout
from lightning_ddp_guard.preflight.record import randomness, sharding, torch_internals
from lightning_ddp_guard.preflight.record.activations import ActivationSampler
from lightning_ddp_guard.preflight.record.draws import Draws
from lightning_ddp_guard.preflight.record.observations import CollectiveCall
from lightning_ddp_guard.preflight.record.passes import BackwardPasses
from lightning_ddp_guard.preflight.record.records import OptimizerStep, ProcessRecord, ProcessSpec, TensorKeys
from lightning_ddp_guard.preflight.record.store import DiskStore
from lightning_ddp_guard.preflight.record.weights import Weights
from lightning_ddp_guard.taps import meshes, process_group
from lightning_ddp_guard.taps.collectives import POINT_TO_POINT, Collective, tap_collectives
from lightning_ddp_guard.taps.ddp import has_comm_hook
from lightning_ddp_guard.taps.layers import NormWithStatistics
from lightning_ddp_guard.taps.tap import Taps, strict_taps

SECONDS_FOR_THE_REST = 10


class Recording:
    """A loop's own part sets `model` and `optimizers`, and calls these as things happen."""

    def __init__(self, spec: ProcessSpec, report: Callable[[ProcessRecord], NoReturn]) -> None:
        self.spec, self.record, self._report = spec, ProcessRecord(), report
        self.store, self.taps = DiskStore(spec.store), strict_taps()
        self.randomness = randomness.SharedRandomStream()
        self.weights = Weights(spec, self.record, self.store)
        self.model = nn.Module()
        self.optimizers: Callable[[], Sequence[Optimizer]] = list
        self.sampler: ActivationSampler | None = None
        self.follows_draws = self.is_complete = False
        self.batch = -1
        self.passes = BackwardPasses().__enter__()
        self._draws = Draws(spec.run, self.record, self.store, self._is_drawing).__enter__()
        self._buffers: TensorKeys | None = None
        self._step_is_noted = False
        self._began = time.monotonic()
        self._reduced: list[Tensor] = []
        self._sends = False
        self._watch_ddp(self.taps)
        tap_collectives(self.taps, self._note_sending)

    def _note_sending(self, call: Collective) -> None:
        self._sends |= call.operation == POINT_TO_POINT

    def _is_drawing(self) -> bool:
        return self.follows_draws and not self.randomness.is_loading

    def _watch_ddp(self, taps: Taps) -> None:
        def wrapped(wrapper: DistributedDataParallel, *_: object, **__: object) -> None:
            self._reduced += [parameter for parameter in wrapper.module.parameters() if parameter.requires_grad]

        taps.after(DistributedDataParallel, "__init__", wrapped)

    def training_starts(self, mesh: DeviceMesh | None = None) -> None:
        self._began, self.follows_draws = time.monotonic(), True
        torch.set_float32_matmul_precision("highest")  # TF32 would round like a 16-bit type, unseen
        torch.backends.cudnn.allow_tf32 = False
        if not self.spec.run.recorded:
            self._prepare_a_rank(mesh)
        randomness.switch_off_dropout_layers(self.model)
        self.sampler = ActivationSampler(self.model, len(self.spec.run.recorded) or 1)
        if self.spec.run.measure_noise:
            self.randomness.watch_unshared_draws()
        if torch_internals.has_tensors_that_ddp_ignores(self.model) and not self.spec.run.recorded:
            self.record.inconclusive_reasons.append(
                "DDP is told to ignore some tensors, so the ranks are not copies of one model. Check a"
                " configuration that ignores none."
            )

    def _prepare_a_rank(self, mesh: DeviceMesh | None) -> None:
        group = None
        if meshes.is_sharded(self.model):
            data = sharding.read_the_mesh(self.model, mesh, self.record, self.taps).data
            group = process_group.group_of(data)
        elif library := layout.flattener_of(self.model):
            self.record.notes.append(f"{library} was run with every rank holding the whole model.")
        if self.spec.run.sync_batchnorm and len(self.record.peers) < self.spec.world_size:
            SyncBatchNorm.convert_sync_batchnorm(self.model, group)

    def parameters(self) -> dict[str, Tensor]:
        named = meshes.named_parameters(self.model)
        known = {id(parameter) for parameter in named.values()}
        for index, optimizer in enumerate(self.optimizers()):
            held = (p for group in optimizer.param_groups for p in group["params"])
            named |= {f"optimizer {index}, tensor {i}": p for i, p in enumerate(held) if id(p) not in known}
        return named

    def sync(self, point: str, with_buffers: bool = False) -> None:
        buffers = dict(self.model.named_buffers()) if with_buffers else {}
        if with_buffers:
            sharding.reshard(self.model)
        with self.randomness.loading():
            self.weights.sync(point, self.parameters() | buffers)

    def batch_starts(self, batch: object) -> None:
        self.batch += 1
        # Buffers start equal and then go their own way, so that a queue of local keys shows in the gradients.
        self.sync(f"batch {self.batch}", with_buffers=not self.batch)
        self.weights.sync_optimizers(f"batch {self.batch}", self.optimizers(), self.parameters())
        if self._buffers is None:
            self._buffers = self.weights.keys_of(_state_buffers(self.model))
        if self.sampler:
            self.sampler.expect(batch)
        self.passes.start_batch(self.parameters().values() if self.spec.run.shrink_gradients else ())

    def note_collective(self, call: CollectiveCall) -> None:
        if self.sampler:
            self.passes.collectives.append(replace(call, modules=tuple(self.sampler.running)))

    def before_backward(self, loss: Tensor, route: Backward) -> None:
        self.passes.before_backward(loss, sharding.route(self.model) or route)
        self.record.loss_epsilon = max(self.record.loss_epsilon, torch.finfo(loss.dtype).eps)

    def after_backward(self) -> None:
        self.passes.after_backward(self.parameters())

    def begin_step(self, optimizer: Optimizer) -> None:
        if self._step_is_noted or self.sampler is None:
            return
        self._step_is_noted = True
        self.weights.sync_optimizers(f"step {len(self.record.steps)}", self.optimizers(), self.parameters())
        self._draws.step_is_over()
        present = self._gradients(optimizer)
        gradients = {name: self.passes.gradients.get(name, gradient) for name, gradient in present.items()}
        index = next((i for i, known in enumerate(self.optimizers()) if known is optimizer), 0)
        keys, given, activations = self.weights.keys_of(gradients), self.weights.keys_of(present), self.sampler.take()
        buffers, draws, passes = self._buffers or {}, self.randomness.draws(of_torch=False), self.passes.take()
        self.record.steps.append(OptimizerStep(self.batch, index, keys, given, activations, buffers, draws, passes))
        epsilons = [torch.finfo(gradient.dtype).eps for gradient in gradients.values()]
        self.record.epsilon = max(self.record.epsilon, self.sampler.epsilon, *epsilons)

    def note_given(self, optimizer: Optimizer) -> None:
        """A gradient that is gone by now keeps its value: a rank may drop those that another rank applies."""
        if self._step_is_noted:
            step = self.record.steps[-1]
            step.given.update(self.weights.keys_of(self._gradients(optimizer)))
            step.passes.later_collectives.extend(self.passes.take_collectives())

    def end_step(self) -> None:
        self._step_is_noted = False
        self.sync(f"step {len(self.record.steps)}")  # the next optimizer of this batch must start from equal weights

    def batch_ends(self) -> int:
        """Returns how many batches have ended in a step."""
        self.passes.end_batch()
        self._step_is_noted = False
        stepped = {step.batch for step in self.record.steps}
        if self.batch in stepped:
            self._buffers = None
        return len(stepped)

    def _gradients(self, optimizer: Optimizer) -> dict[str, Tensor]:
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        return {name: p.grad for name, p in self.parameters().items() if id(p) in stepped and p.grad is not None}

    def describe_job(self, wrappers: Sequence[object]) -> None:
        job, reduced = self.record.job, set(map(id, self._reduced)) | meshes.managed_ids(self.model)
        if layout.flattener_of(self.model):
            reduced |= set(map(id, self.model.parameters()))
        if self._sends and not self._reduced:
            self.record.inconclusive_reasons.append(f"The {layout.PIPELINE}. Check a configuration with one stage.")
        trained = {name for step in self.record.steps for name in step.given}
        job.outside_reducer = [n for n, p in self.parameters().items() if n in trained and id(p) not in reduced]
        for wrapper in (wrapper for wrapper in wrappers if isinstance(wrapper, DistributedDataParallel)):
            job.has_comm_hook |= has_comm_hook(wrapper)
            job.static_graph |= wrapper.static_graph

    def complete(self) -> None:
        """What follows may still print numbers. But the record stands if that fails, hangs or takes long."""
        if not self.is_complete:
            self.is_complete = True
            timer = threading.Timer(SECONDS_FOR_THE_REST + 2 * (time.monotonic() - self._began), self.finish)
            timer.daemon = True
            timer.start()

    def note_unshared_draws(self, phase: str) -> None:
        if self.randomness.take_unshared_draws(of_torch=phase == "validation"):
            self.record.unshared_draws.add(phase)

    def finish(self) -> NoReturn:
        self._report(replace(self.record, printed=self.record.printed.copy()))


def _state_buffers(model: nn.Module) -> Mapping[str, Tensor]:
    """Running statistics are left out: they take no part in a training step."""
    return {
        name: buffer
        for prefix, module in model.named_modules()
        if not isinstance(module, NormWithStatistics)
        for name, buffer in module.named_buffers(prefix, recurse=False)
    }
