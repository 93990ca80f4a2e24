"""The seams of torch through which every training loop goes, whatever framework it is written in."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_ddp_guard.taps.layers import is_recomputing
from lightning_ddp_guard.taps.loaders import Loader
from lightning_ddp_guard.taps.patches import Call
from lightning_ddp_guard.taps.tap import Taps

Run = Callable[[], object]  # the job's own call


class Listener(Protocol):
    def iterates(self, loader: Loader, make_iterator: Run) -> None: ...
    def fetches(self, iterator: object, fetch: Run) -> None: ...
    def forward_starts(self, wrapper: DistributedDataParallel, inputs: object) -> None: ...
    def runs_backward(self, loss: Tensor | None, backward: Run) -> None:
        """`loss` is None where the pass starts from anything but one number."""

    def optimizer_steps(self, optimizer: Optimizer) -> None:
        """More than once where optimizers are nested, and also where a scaler goes on to skip the step."""

    def optimizer_stepped(self, optimizer: Optimizer) -> None: ...
    def join_starts(self) -> None: ...
    def join_ended(self) -> None: ...


def tap_training(taps: Taps, listener: Callable[[], Listener | None]) -> None:
    """Nothing is heard from inside a backward pass, where checkpointing runs forward and backward passes again."""

    def heard(act: Callable[..., None]) -> Callable[..., None]:
        def tell(*args: object, **kwargs: object) -> None:
            if not is_recomputing() and (current := listener()) is not None:
                act(current, *args, **kwargs)

        return tell

    taps.around(DataLoader, "__iter__", heard(lambda to, call, loader: to.iterates(loader, lambda: call(loader))))
    taps.around(_BaseDataLoaderIter, "__next__", heard(lambda to, call, it: to.fetches(it, lambda: call(it))))
    # Not `forward`: the model runs inside that, and would not be compiled under a tap.
    taps.before(DistributedDataParallel, "_pre_forward", heard(_forward_starts))
    around_backward(taps, heard(lambda to, loss, backward: to.runs_backward(loss, backward)))
    taps.hook(register_optimizer_step_pre_hook, heard(lambda to, optimizer, *_: to.optimizer_steps(optimizer)))
    taps.hook(register_optimizer_step_post_hook, heard(lambda to, optimizer, *_: to.optimizer_stepped(optimizer)))
    taps.before(GradScaler, "step", heard(_scaler_steps))
    taps.after(Join, "__enter__", heard(lambda to, join: to.join_starts() if join._enable else None))
    taps.after(Join, "__exit__", heard(lambda to, join, error, *_: None if error else to.join_ended()))


def _forward_starts(to: Listener, wrapper: DistributedDataParallel, /, *args: object, **kwargs: object) -> None:
    to.forward_starts(wrapper, (args, kwargs))


def around_backward(taps: Taps, act: Callable[[Tensor | None, Run], None]) -> None:
    """Once for each pass: a torch function mode makes the same call again, and checkpointing makes inner ones."""
    running = False

    def outermost(call: Call, /, *args: object, **kwargs: object) -> None:
        nonlocal running
        if running:
            return
        roots, running = args[0] if args else kwargs.get("tensors"), True
        root = roots[0] if isinstance(roots, list | tuple) and len(roots) == 1 else roots
        try:
            act(root if isinstance(root, Tensor) and root.numel() == 1 else None, lambda: call(*args, **kwargs))
        finally:
            running = False

    taps.around(torch.autograd, "backward", outermost)


def _scaler_steps(to: Listener, scaler: GradScaler, /, optimizer: object, *_: object, **__: object) -> None:
    if scaler.is_enabled() and isinstance(optimizer, Optimizer):
        to.optimizer_steps(optimizer)
