"""Which framework a call comes through. None of them is imported."""

import sys

from lightning_ddp_guard.taps import stack

FABRIC = ("lightning.fabric.", "lightning_fabric.")
TRAINER = ("lightning.pytorch.", "pytorch_lightning.")


def is_called_from(*packages: str) -> bool:
    return any(f"{frame.module}.".startswith(packages) for frame in stack.outward())


def has_an_accelerator() -> bool:
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return bool(getattr(state, "_shared_state", None))


def loads_for_all_ranks() -> bool:
    """Accelerate's dispatcher fetches on rank 0 alone, and deals the batches out."""
    dispatcher = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderDispatcher", None)
    return dispatcher is not None and any(frame.code is dispatcher.__iter__.__code__ for frame in stack.outward())
