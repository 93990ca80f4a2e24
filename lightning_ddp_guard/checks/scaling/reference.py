"""The recipe that a rate must follow from."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from lightning_ddp_guard.core import parsing

TOLERANCE = 0.1
_LAWS: dict[str, Callable[[float], float]] = {"linear": float, "sqrt": math.sqrt, "none": lambda _: 1.0}


def is_adaptive(optimizer: object) -> bool:
    inner = getattr(optimizer, "optim", optimizer)  # a sharded optimizer's own
    names = " ".join(cls.__name__.upper() for cls in type(inner).__mro__)
    return "SGD" not in names and "LARS" not in names and "LARC" not in names


@dataclass(frozen=True)
class Reference:
    rates: tuple[float, ...]  # one for all optimizers, or one each
    batch_size: int
    rule: str | Callable[[float], float]

    @classmethod
    def parse(cls, rate: object, batch_size: object, rule: object) -> "Reference | None":
        rule = rule if callable(rule) else parsing.choice("rule", rule, ("auto", *_LAWS))
        if rate is None and batch_size is None:
            return None
        if rate is None or batch_size is None:
            missing = "reference_lr" if rate is None else "reference_batch_size"
            raise ValueError(
                f"{missing} is missing. Give both reference_lr and reference_batch_size, as in"
                " LRScalingGuard(reference_lr=0.1, reference_batch_size=256), or neither."
            )
        listed = rate if isinstance(rate, list | tuple) and rate else [rate]
        rates = tuple(parsing.positive_number("reference_lr", one) for one in listed)
        if callable(rule):
            try:
                factor = rule(2.0)
            except TypeError as error:
                raise ValueError(f"rule must take one argument, the ratio of the batches ({error}).") from None
            parsing.positive_number("rule(2.0)", factor)
        return cls(rates, parsing.positive_integer("reference_batch_size", batch_size), rule)

    def law(self, adaptive: bool) -> str:
        if callable(self.rule):
            return "your own"
        return self.rule if self.rule != "auto" else "sqrt" if adaptive else "linear"

    def advised_factor(self, batch: float, adaptive: bool) -> float:
        law = self.rule if callable(self.rule) else _LAWS[self.law(adaptive)]
        return float(law(batch / self.batch_size))

    def passing_factors(self, batch: float) -> tuple[float, float]:
        low, high = sorted(self.advised_factor(batch, adaptive) for adaptive in (True, False))
        return low * (1 - TOLERANCE), high * (1 + TOLERANCE)
