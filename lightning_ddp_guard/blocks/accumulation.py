"""`AccumulatedMean`: one mean over all targets of an optimizer step."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ddp_guard.blocks.collectives import Group, add_up, group_size, process_group_of, total_and_count


class AccumulatedMean:
    """A loss averaged over the targets of all micro-batches and all ranks of one optimizer step.

    Their number is known only after the last micro-batch. So every target gets one weight at first, and `rescale`
    corrects the gradients before the step:

        def training_step(self, batch, batch_idx):
            return self.mean(summed_loss, target_count)

        def on_before_optimizer_step(self, optimizer):
            self.mean.rescale(optimizer, self.trainer.accumulate_grad_batches)

    The whole gradient is rescaled, so the whole loss must go through the mean. Every rank must make the first call,
    and call `rescale`; between those, ranks may have different numbers of micro-batches.
    """

    def __init__(self, group: Group = None) -> None:
        self._group = process_group_of(group)
        self._typical: Tensor | None = None  # a count near the real ones, so that half precision does not overflow
        self._targets: Tensor | None = None  # on this rank, since the last step

    def __call__(self, total: Tensor, count: Tensor | float) -> Tensor:
        """The loss of one micro-batch, from its summed loss and number of targets. Its value is their quotient."""
        local, targets = total_and_count("AccumulatedMean", total, count)
        mean = torch.where(targets > 0, local.detach() / targets, 0)
        if not local.requires_grad:  # as in validation
            return mean
        if self._typical is None:
            self._typical = self._mean_over_ranks(targets).clamp(min=1)
        self._targets = targets if self._targets is None else self._targets + targets
        share = local / self._typical.to(local)
        return share + (mean - share.detach())

    @torch.no_grad()
    def rescale(self, optimizer: Optimizer, accumulation: int = 1) -> None:
        """Once for each step, before clipping. `accumulation` is what the loop has divided each loss by."""
        if self._typical is None:
            raise RuntimeError("AccumulatedMean.rescale() comes after the backward pass of a loss that it has made.")
        own = torch.zeros_like(self._typical) if self._targets is None else self._targets
        targets, self._targets = self._mean_over_ranks(own), None
        factor = torch.where(targets > 0, accumulation * self._typical.to(targets) / targets, 0)
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                if tensor.grad is not None:
                    tensor.grad.mul_(factor.to(tensor.grad.device))

    def _mean_over_ranks(self, count: Tensor) -> Tensor:
        ranks = group_size(self._group)
        return add_up(count.clone(), self._group) / ranks if ranks > 1 else count
