"""Lines of the user's own code."""

import ast
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from itertools import takewhile

from torch import nn

from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.frameworks.trainer import parity as internals
from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer
from lightning_ddp_guard.preflight.record.records import ProcessRecord
from lightning_ddp_guard.taps import source, stack

_MAX_BUFFERS = 8
_WORLD_SIZE = ("world_size", "get_world_size", "num_devices")
_AROUND_THE_UPDATE = ("configure_gradient_clipping", "on_before_optimizer_step", "on_after_backward", "optimizer_step")


def frames_in_fit() -> Iterator[stack.Frame]:
    """The line that calls `fit` is behind everything, and the place of nothing."""
    return takewhile(lambda frame: frame.code.co_name != "fit" or frame.package not in stack.PLUMBING, stack.outward())


def line_in_fit() -> Line | None:
    return stack.users_line(frames_in_fit())


@functools.cache
def definition_of(forward: Callable[..., object]) -> Line | None:
    """None for torch's own functions."""
    code = getattr(forward := inspect.unwrap(forward), "__code__", None)
    if code is None or not stack.is_users(forward.__module__, code.co_filename):
        return None
    return Line(os.path.abspath(code.co_filename), code.co_firstlineno, code.co_name)


def _edits_gradients(node: ast.AST) -> bool:
    clips = isinstance(node, ast.Call) and source.name_of(node.func).startswith("clip_grad")
    return clips or source.writes(node, "grad")


def read_a_trainers_source(trainer: Trainer, record: ProcessRecord) -> None:
    """Reading is slow, so it covers only what a finding is likely to name."""
    model, job = trainer.lightning_module, record.job
    job.training_step = source.definition(model, "training_step")
    step = list(source.methods(model, "training_step"))
    job.reads_world_size = source.first(step, lambda node: source.name_of(node) in _WORLD_SIZE)
    owners = (model, *internals.callbacks_of(trainer))
    hooks = [hook for owner in owners for hook in source.methods(owner, *_AROUND_THE_UPDATE)]
    hooks += [hook for optimizer in trainer.optimizers for hook in source.methods(optimizer, "step")]
    job.edits_gradients = source.first(hooks + step, _edits_gradients) or next((hook.line() for hook in hooks), None)
    _find_layers_and_buffers(model, record)


def read_a_loops_source(model: nn.Module, record: ProcessRecord) -> None:
    job = record.job
    job.training_step = record.steps[0].passes.last_backward_line
    if function := source.function_at(job.training_step):
        job.edits_gradients = source.first([function], _edits_gradients)
        scales = (node for node in function.nodes() if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr))
        found = [
            node
            for node in scales
            if source.mentions(node, *_WORLD_SIZE) and source.mentions(node, "loss", "backward", "grad")
        ]
        job.reads_world_size = function.line(found[0]) if found else None
    _find_layers_and_buffers(model, record)


def _find_layers_and_buffers(model: nn.Module, record: ProcessRecord) -> None:
    job, steps = record.job, record.steps
    batchnorms = [activation.module for activation in steps[0].activations if activation.kind == "batchnorm"]
    job.lines = {name: source.creation(model, name) for name in batchnorms[:1] + job.outside_reducer[:1]}
    changed = [name for name, key in steps[-1].buffers.items() if key != steps[0].buffers.get(name)]
    for name in changed[:_MAX_BUFFERS]:
        job.lines[name] = source.later_write(model, name) or source.creation(model, name)
