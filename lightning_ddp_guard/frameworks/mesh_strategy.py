"""`ModelParallelStrategy`, the Trainer's or Fabric's, for the ranks of a check."""

import copy
from collections.abc import Callable, Sequence


def refitted(asked: object, devices: int, nodes: int, fit: Callable[[Sequence[int]], Sequence[int]]) -> object | None:
    """A copy with the mesh that `fit` makes of the script's. None for any other strategy."""
    if not hasattr(asked, "_tensor_parallel_size"):
        return None
    settings = vars(strategy := copy.copy(asked))
    automatic = {"_data_parallel_size": nodes, "_tensor_parallel_size": devices}
    shape = [size if settings[name] == "auto" else settings[name] for name, size in automatic.items()]
    settings.update(zip(automatic, fit(shape)), _process_group_backend=None, _accelerator=None)
    settings.update(_parallel_devices=None, cluster_environment=None)
    return strategy
