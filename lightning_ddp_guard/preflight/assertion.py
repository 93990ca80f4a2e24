"""The check as an assertion, for users' own tests."""

import os
from collections.abc import Callable, Sequence

from lightning_ddp_guard.preflight import rules  # noqa: F401  (registers them)
from lightning_ddp_guard.preflight.launch.options import ParityOptions, UserScript


def assert_parity(
    job: str | os.PathLike[str] | Callable[..., object],
    *args: str | os.PathLike[str],
    ranks: int = ParityOptions.ranks,
    steps: int = ParityOptions.steps,
    accelerator: str = ParityOptions.accelerator,
    timeout: float = ParityOptions.timeout,
    accept_batchnorm: bool = False,
    ignore_metrics: Sequence[str] = (),
    keep_precision: bool = False,
) -> None:
    """Assert that `ranks` processes compute the gradients and validation metrics that one process would.

    `job` is a script's path, `"-m"` followed by a module's name, or a function that makes a Trainer and
    calls `fit`. It gets `args`, and runs in child processes. The options are those of `ddp-guard parity`.

    Raises `AssertionError` with the cause on a mismatch, and with the reason if it is inconclusive.
    Raises `RuntimeError` when the job is missing, raises, hangs or never calls `fit`.
    """
    __tracebackhide__ = True
    # Here, so that importing this function costs neither torch nor Lightning.
    import torch

    from lightning_ddp_guard.preflight.verdict import check

    if not all(isinstance(argument, str | os.PathLike) for argument in args):
        raise TypeError(f"assert_parity() passes only strings and paths to the job, not {args!r}.")
    arguments = tuple(os.fspath(argument) for argument in args)
    if job == "-m" and arguments:
        target = UserScript(arguments[0], arguments[1:], is_module=True)
    elif callable(job) or isinstance(job, str | os.PathLike):
        target = UserScript(job if callable(job) else os.fspath(job), arguments)
    else:
        raise TypeError(f"assert_parity() takes a script's path or a function, not {type(job).__name__}.")
    if isinstance(job, torch.nn.Module):
        raise TypeError("assert_parity() takes a function that makes the model and calls fit, not the model.")
    ignored = (ignore_metrics,) if isinstance(ignore_metrics, str) else tuple(ignore_metrics)
    # Earlier tests may have started threads of OpenMP or of a GPU's autograd, which no fork survives.
    may_fork = not torch.cuda.device_count()
    options = ParityOptions(ranks, steps, accelerator, timeout, accept_batchnorm, ignored, 1, may_fork, keep_precision)
    outcome = check(target, options, lambda _: None)
    if outcome.verdict != "match":
        raise AssertionError("\n".join(text.plain for text in outcome.texts()).strip())
