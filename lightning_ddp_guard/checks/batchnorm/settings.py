from dataclasses import dataclass

from lightning_ddp_guard.core import parsing


@dataclass(frozen=True)
class BatchNormSettings:
    require: bool = False
    min_batch_size: int = 16

    @classmethod
    def parse(cls, require: object, min_batch_size: object) -> "BatchNormSettings":
        return cls(parsing.boolean("require", require), parsing.positive_integer("min_batch_size", min_batch_size))
