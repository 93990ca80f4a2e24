import math

from lightning_ddp_guard.checks.scaling.noise import MIN_SAMPLES, Estimate
from lightning_ddp_guard.checks.scaling.reference import Reference
from lightning_ddp_guard.core.finding import Finding, Severity
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.text import plural

FAMILY = "LRScalingGuard"


class UnscaledLr(Rule, family=FAMILY, repairable=True):
    """The learning rate does not follow the global batch.

    With `LRScalingGuard(reference_lr, reference_batch_size, rule)`: an error when the peak learning rate is more than
    10% away from what `rule` gives for the global batch (batch x ranks x accumulation). `rule` is `"linear"`,
    `"sqrt"`, `"none"`, a function from the ratio of the batches to a factor, or `"auto"`, under which anything
    from sqrt to linear passes, and advice and repair are linear for SGD and LARS and sqrt for the rest.

    The peak is read from the scheduler, so a warm-up is fine; a schedule with code of your own is asked in a
    forked copy of rank 0, for 2 s at most. A learning rate that is set by hand, or that cannot be foreseen, is judged
    too low only once it has stopped rising.
    It is enough that one parameter group fits. Give a list of learning rates to judge
    each optimizer by its own; with one learning rate, an optimizer left at exactly that rate is a warning.

    Without a reference it is a warning when a resume changes the global batch and not the learning rate. Advice on it
    then comes from `scaling-efficiency`, once it is measured.

    Fix: set the learning rate that the finding gives. The repair scales every group and its schedulers before the
    first step; a resumed learning rate that already fits is left alone.
    """


class ScheduleLengthMismatch(Rule, family=FAMILY, needs_trainer=True):
    """The schedule is about world-size times longer or shorter than the run.

    A warning, for schedulers that step with the optimizer, `LambdaLR` included. A length taken from
    `len(loader)` before Lightning shards it is N times too long, so the learning rate never comes down. One that is
    divided twice ends after 1/N of the run. Warm-ups, cycles, staircases and endless decay are fine, and runs
    with `limit_train_batches` are not judged.

    Fix: size it with `self.trainer.estimated_stepping_batches`.
    """


class ShortAccumulationWindow(Rule, family=FAMILY, needs_trainer=True):
    """An optimizer step accumulates fewer batches than it divides by.

    A warning when a rank's epoch is shorter than `accumulate_grad_batches`, which more ranks can bring
    about; a note when only the epoch's last window is short. Lightning steps at the end of the epoch and
    still divides the loss by the full window.

    Fix: divide `accumulate_grad_batches` by the number of ranks.
    """


class ScalingEfficiency(Rule, family=FAMILY, formerly=("unscaled-lr",)):
    """What the measured gradient noise says about this global batch.

    A note, when N ranks are measured to be worth at most three quarters of N, so that the usual scaling of the
    learning rate does not hold. The figures are in the report's `scaling` field either way.

    On audited steps, each rank's squared gradient norm and that of their average give the gradient
    noise scale (McCandlish et al. 2018) and the gain of N ranks over one (AdaScale, Johnson et al. 2020), with
    no extra backward pass. The gain, from 1 to N, is how many one-device steps a step is worth. Past the
    noise scale, a larger batch mostly costs epochs.

    The latest 32 audited steps are used, with a 95% jackknife interval; under 6 it says "too few samples". The
    noise scale grows as a model trains. It needs one optimizer, one synced backward pass a step, and
    ranks whose gradients are independent, which synchronised BatchNorm and gathered features are not.

    To match one device: multiply its learning rate by the gain (by the root for adaptive optimizers, where the theory
    is looser), and its epochs by N over the gain.
    """


class WrongWorldSize(Rule, family=FAMILY, needs_trainer=True):
    """Fewer processes run than devices x nodes.

    An error. Lightning shards the data by devices x nodes whatever was launched, so the shards of the
    missing ranks are never seen. It happens under SLURM with too few tasks, or when the script makes a smaller
    process group of its own. A warning when torchrun, srun or mpirun started several copies and each fits a
    Trainer on one device; a sweep that is launched so can ignore the rule.

    Fix: launch one process a device (`--ntasks-per-node`, `--nproc-per-node`), or lower `devices` and `num_nodes`.
    """


def unscaled_lr(
    severity: Severity,
    subject: str,
    peak: float,
    rate: float,
    batch: float,
    sum_text: str,
    reference: Reference,
    adaptive: bool,
) -> Finding:
    advised = rate * reference.advised_factor(batch, adaptive)
    harm = "The run takes fewer steps and they are no larger, so it ends undertrained."
    return UnscaledLr.finding(
        severity,
        subject,
        f"The peak learning rate is {peak:.4g} at a global batch of {batch:,.10g} ({sum_text}). From {rate:.4g} at"
        f" {reference.batch_size:,}, {reference.law(adaptive)} scaling gives {advised:.4g}.",
        consequence=harm if peak < advised else "Steps are larger than the recipe's, and training may be unstable.",
        fix=f"set the peak learning rate to {advised:.4g}" + (", and warm up to it" if advised > 4 * rate else ""),
    )


def resumed_with_other_batch(peak: float, before: float, batch: float, adaptive: bool) -> Finding:
    factor = (batch / before) ** (0.5 if adaptive else 1)
    return UnscaledLr.finding(
        "warning",
        "optimizer 0",
        f"The checkpoint was trained at a global batch of {before:,.10g} and this run has {batch:,.10g}, with the"
        f" same peak learning rate, {peak:.4g}.",
        consequence="A checkpoint restores its own learning rate, whatever configure_optimizers now sets.",
        fix=f"keep the global batch, with the batch size or accumulation; or scale the learning rate by"
        f" {factor:.3g} with"
        f" LRScalingGuard(reference_lr={peak:.4g}, reference_batch_size={before:.0f}, fix=True)",
    )


def schedule_length(name: str, length: int, steps: int, world: int) -> Finding:
    long = length > steps
    return ScheduleLengthMismatch.finding(
        "warning",
        name,
        f"The schedule ends after {plural(length, 'step')}, and the run on {world} ranks takes {steps:,}.",
        consequence="The run stops before the learning rate has come down."
        if long
        else "The schedule is over long before the run.",
        fix=f"give it {steps:,} steps: self.trainer.estimated_stepping_batches as it stands, which has counted the"
        " ranks and the accumulation",
    )


def short_window(batches: int, window: int, debugging: bool) -> Finding:
    every = batches < window
    return ShortAccumulationWindow.finding(
        "warning" if every and not debugging else "info",
        "accumulate_grad_batches",
        f"A rank's epoch has {plural(batches, 'batch')} and the window is {window}, so"
        f" {'every' if every else 'the last'} step accumulates {batches % window}.",
        consequence=f"Its loss is still divided by {window}, so that step is smaller than planned.",
        fix=f"use a window that divides {batches}; with more ranks, divide accumulate_grad_batches by their number",
    )


def wrong_world_size(running: int, devices: int, nodes: int) -> Finding:
    return WrongWorldSize.finding(
        "error",
        "world size",
        f"The job has {plural(running, 'process')}, and the Trainer asks for {devices * nodes}"
        f" ({plural(devices, 'device')} x {plural(nodes, 'node')}).",
        consequence=f"The data is still cut into {devices * nodes} shards, and only {running} of them are read.",
        fix=f"launch {devices} tasks a node (--ntasks-per-node, --nproc-per-node), or lower devices and num_nodes",
    )


def lone_copies(copies: int, variable: str) -> Finding:
    return WrongWorldSize.finding(
        "warning",
        "world size",
        f"A launcher started {copies} copies of this script ({variable}={copies}), and each trains alone.",
        consequence="No gradient is shared: each copy goes through all the data, and may overwrite the others' files.",
        fix=f'pass strategy="ddp_guard" or "ddp", with devices x num_nodes = {copies}',
    )


def rate_scaled(subject: str, before: float, factor: float, batch: float) -> Finding:
    return UnscaledLr.repair(
        subject,
        f"The peak learning rate was scaled from {before:.4g} to {before * factor:.4g} for the global batch of"
        f" {batch:,.10g},"
        " with its other groups and its schedulers.",
        fix=f"set the peak learning rate to {before * factor:.4g}",
    )


def scaling_efficiency(found: Estimate, world: int, batch: int, adaptive: bool, peak: float) -> Finding:
    gain, factor = found.gain, found.gain ** (0.5 if adaptive else 1)
    in_figures = (
        f"; if {peak:.4g} is the peak learning rate of one device, that is {peak * factor:.4g}" if peak > 0 else ""
    )
    lowest, scale, highest = (batch * value for value in found.noise_in_batches(world))
    noise = f"{scale:,.0f} samples ({lowest:,.0f} to {highest:,.0f})"
    if math.isinf(highest):
        noise = f"at least {lowest:,.0f} samples" if math.isfinite(lowest) else "too large to measure at this batch"
    verdict = "still pays off" if lowest > batch * world else "is near the point where more stops paying off"
    if highest < batch * world:
        verdict = "is past the point of paying off"
    return ScalingEfficiency.finding(
        "info",
        "gradient noise",
        f"A step on {world} ranks is worth {gain:.2f} one-device steps (95%: {found.gain_low:.2f} to"
        f" {found.gain_high:.2f}, from {found.samples} audited steps). The gradient noise scale is {noise}.",
        consequence=f"The global batch of {batch * world:,} {verdict}.",
        fix=f"to match one device, run {world / gain:.2f} times its epochs at {factor:.2f} times its learning"
        f" rate{in_figures}",
    )


def too_few_samples(samples: int) -> str:
    return f"too few samples: {samples} audited steps, and it needs {MIN_SAMPLES}"
