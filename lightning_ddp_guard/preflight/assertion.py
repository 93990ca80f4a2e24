"""The checks as assertions, for users' own tests."""

import os
from collections.abc import Callable, Sequence

from lightning_ddp_guard.checks import defaults
from lightning_ddp_guard.core.options import parse_given
from lightning_ddp_guard.preflight import rules  # noqa: F401  (registers them)
from lightning_ddp_guard.preflight.launch.failures import CouldNotRun
from lightning_ddp_guard.preflight.launch.options import CheckOptions, ParityOptions, UserScript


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

    `job` is a script's path, `"-m"` followed by a module's name, or a function that builds a model and
    trains it. It gets `args`, and runs in child processes. The options are those of `ddp-guard parity`.

    Raises `AssertionError` with the cause on a mismatch, and with the reason if it is inconclusive.
    Raises `RuntimeError` when the job is missing, raises, hangs or never trains.
    """
    __tracebackhide__ = True
    from lightning_ddp_guard.preflight.verdict import check  # here, so that importing this costs no torch

    script = _script("assert_parity", job, args)
    options = _options(ranks, steps, accelerator, timeout, accept_batchnorm, ignore_metrics, keep_precision)
    outcome = check(script, options, lambda _: None)
    if outcome.verdict != "match":
        raise AssertionError("\n".join(text.plain for text in outcome.texts()).strip())


def assert_check(
    job: str | os.PathLike[str] | Callable[..., object],
    *args: str | os.PathLike[str],
    world_size: int | None = None,
    ignore: str | list[str] | None = None,
    reference_lr: float | list[float] | None = None,
    reference_batch_size: int | None = None,
    ranks: int = ParityOptions.ranks,
    steps: int | None = None,
    accelerator: str = ParityOptions.accelerator,
    timeout: float = ParityOptions.timeout,
    ignore_metrics: Sequence[str] = (),
    keep_precision: bool = False,
) -> None:
    """Assert that `ddp-guard check` finds nothing: no runtime rule fires, parity holds, and a resume continues.

    `job` and `args` are as in `assert_parity`, and the options are those of the command.

    Raises `AssertionError` with the findings, or with the reason where parity could not decide.
    Raises `RuntimeError` when the job is missing, raises or never trains.
    """
    __tracebackhide__ = True
    from lightning_ddp_guard.preflight.compare import answers
    from lightning_ddp_guard.preflight.questions import ask_all

    script = _script("assert_check", job, args)
    reference = defaults.reference(reference_lr, reference_batch_size)
    asked = CheckOptions(world_size, parse_given(ignore=ignore), reference, may_shorten=steps is None)
    steps = ParityOptions.steps if steps is None else steps
    options = _options(ranks, steps, accelerator, timeout, False, ignore_metrics, keep_precision)
    found = ask_all(script, options, asked, lambda _: None)
    if (code := found.exit_code()) != answers.CLEAN:
        kind = CouldNotRun if code == answers.COULD_NOT_RUN else AssertionError
        raise kind("\n".join(text.plain for text in found.texts()).strip())


def _script(caller: str, job: object, args: Sequence[object]) -> UserScript:
    import torch

    arguments = tuple(os.fspath(argument) for argument in args if isinstance(argument, str | os.PathLike))
    if len(arguments) < len(args):
        raise TypeError(f"{caller}() passes only strings and paths to the job, not {args!r}.")
    if isinstance(job, torch.nn.Module):
        raise TypeError(f"{caller}() takes a function that makes the model and calls fit, not the model.")
    if job == "-m" and arguments:
        return UserScript(arguments[0], arguments[1:], is_module=True)
    if callable(job) or isinstance(job, str | os.PathLike):
        return UserScript(job if callable(job) else os.fspath(job), arguments)
    raise TypeError(f"{caller}() takes a script's path or a function, not {type(job).__name__}.")


def _options(
    ranks: int, steps: int, accelerator: str, timeout: float, accept_batchnorm: bool, ignored: Sequence[str], keep: bool
) -> ParityOptions:
    import torch

    globs = (ignored,) if isinstance(ignored, str) else tuple(ignored)
    # Earlier tests may have started threads of OpenMP or of a GPU's autograd, which no fork survives.
    may_fork = not torch.cuda.device_count()
    return ParityOptions(ranks, steps, accelerator, timeout, accept_batchnorm, globs, 1, may_fork, keep)
