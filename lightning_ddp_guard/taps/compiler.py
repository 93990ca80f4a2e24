"""Staying out of `torch.compile`'s way, without paying for dynamo's import in jobs that do not compile."""

from collections.abc import Callable

import torch
from torch import nn


def uncompiled(function: Callable[..., object]) -> Callable[..., object]:
    return torch._disable_dynamo(function)


def may_break_graph() -> bool:
    """False under `fullgraph=True` and in an export. dynamo calls this while it traces, and keeps the answer."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        tracer = InstructionTranslator.current_tx()
    except AttributeError:  # something other than dynamo is tracing
        return False
    return tracer is not None and not (tracer.one_graph or getattr(tracer, "error_on_graph_break", False))


may_break_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_compiled(model: nn.Module) -> bool:
    return getattr(model, "_compiler_ctx", None) is not None or any(
        "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None
        for module in model.modules()
    )
