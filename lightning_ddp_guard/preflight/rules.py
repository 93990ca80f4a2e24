"""The ways in which N ranks and one process disagree, and a resumed run and an unbroken one."""

from lightning_ddp_guard.core.rule import Rule


class GradientScale(Rule, family="parity"):
    """The ranks' gradient is a constant multiple of one process's.

    `ddp-guard parity` runs the same samples from the same weights on N ranks and in one process. This rule
    fires when one factor, the same at every step, explains every tensor whose gradient differs. That may be
    after the backward pass, or as the optimizer gets it: a clipping norm that is summed over ranks is too large.

    DDP averages the ranks' gradients. A loss that is summed over the batch, or a gather that passes gradient
    to the rank's own samples only, therefore gives 1/N; a loss multiplied by the world size gives N. With SGD
    the factor acts as a change of learning rate whenever the number of GPUs changes. Adam hides it, except
    in clipping and in the balance between loss terms.

    Fix: average the loss over the batch and leave the world size out of it. Gather with
    `lightning_ddp_guard.gather(x)`, which sums the gradient from all ranks. Clip as in one process.
    """


class BatchCoupledLayer(Rule, family="parity"):
    """A layer's output for a sample depends on the rest of the rank's batch.

    `ddp-guard parity` follows every sample of every rank through the model, on N ranks and in one process. This
    rule names the first module that gets the same input in both and gives another output.

    Such a layer sees 1/N of the global batch, so the model that is trained changes with the number of GPUs.
    For BatchNorm with 16 samples a rank or more that is commonly accepted, and the finding is a warning.
    After a BatchNorm the check runs again with the layers synchronised, to look for a second cause.

    Fix: for BatchNorm, `Trainer(sync_batchnorm=True)`, or accept it with `--accept-batchnorm`. In other
    layers take batch statistics over `lightning_ddp_guard.gather(x)`, and mask padding out.
    """


class BatchCoupledLoss(Rule, family="parity"):
    """The mean of the ranks' losses is not the loss of the global batch.

    `ddp-guard parity` found that the layers give the same outputs on N ranks and in one process, and that
    the loss and its gradient differ.

    DDP is exact only for a loss that is a mean over samples. A contrastive loss sees 1/N of its negatives. A
    mean over tokens or boxes weights each rank equally, however many it has. Dice, variance and correlation
    terms are computed on a part of the batch. The finding tells uneven targets from samples that are coupled.

    Fix: compute the loss on `lightning_ddp_guard.gather(features)`. For a mean over a varying number of
    targets, return `lightning_ddp_guard.global_mean(summed_loss, count)`.
    """


class GradientMismatch(Rule, family="parity"):
    """Gradients differ from one process's, and no layer or loss explains it.

    `ddp-guard parity` found a difference beyond rounding that is not a constant factor. The finding says
    what else it saw: ranks that disagree with each other, a buffer that went another way, or an equal loss.

    An equal loss with another gradient means that a collective dropped gradient, as `self.all_gather(x)`
    and `torch.distributed.all_gather` do. A buffer that differs is a queue or a centre that was updated from
    one rank's samples. Ranks that disagree have a tensor that DDP does not reduce.

    Fix: gather with `lightning_ddp_guard.gather(x)`, also before updating a buffer. Create and unfreeze
    every parameter before DDP wraps the model, and call `self.manual_backward` in manual optimization.
    """


class MetricParity(Rule, family="parity"):
    """A logged validation value, or a printed number, differs from one process's.

    `ddp-guard parity` validates the same samples with the same weights on N ranks and in one process, and
    compares what rank 0 logs for the epoch. One process validates in the dataset's order. A value also passes
    if one process gets it from the ranks' own batches, in whichever order they come.

    A value that is not synchronised describes rank 0's share only. A count that is averaged, or a mean that
    is summed, is off by N. The mean of the ranks' F1, AUROC or perplexity is not that of the whole set. A gather
    returns results rank by rank, so they do not line up with a table in the dataset's order.
    Checkpoints and early stopping then follow the wrong number.

    A printed number is a warning, and only for an exact relation: it is one rank's share of a total or of an
    evaluation, the sum of the ranks' means, or 1/N of the truth. A rank's own training loss is fine.

    Fix: log means with `sync_dist=True` and sums with `sync_dist=True, reduce_fx="sum"`. For anything
    else log a torchmetrics object. Pair gathered results with a table by an index that comes with each sample.
    In a plain loop, all-reduce the total and the count. Leave a value out with `--ignore-metric`.
    """


class ResumeMismatch(Rule, family="parity", needs_trainer=True):
    """A resumed run departs from the unbroken one.

    `ddp-guard check` saves a Trainer's checkpoint at the end of an epoch, resumes from it in new processes, and
    compares the next two steps. A warning names the first state that differs: the order of the data, the learning
    rate, an average of the weights, or a counter or tensor that changes the loss. Such a value is named only if
    putting it back ends the departure, so timers and statistics for logging are fine.

    What Lightning never restores is a note: the random streams, and the epoch of a sampler behind loader workers.

    Fix: keep the value in the checkpoint: as a buffer, in `on_save_checkpoint` and `on_load_checkpoint`, or in a
    callback's `state_dict` and `load_state_dict`. Or work it out from `self.global_step`.
    """
