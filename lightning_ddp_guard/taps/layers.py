"""torch's private base classes of normalisation layers, and whether a layer is being run again."""

import torch
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

BatchNorm = _BatchNorm
NormWithStatistics = _NormBase


def is_recomputing() -> bool:
    """Whether a forward that runs now is activation checkpointing's, inside a backward pass."""
    return torch._C._current_graph_task_id() != -1
