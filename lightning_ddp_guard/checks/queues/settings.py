from dataclasses import dataclass
from fnmatch import fnmatchcase

from lightning_ddp_guard.core import parsing


@dataclass(frozen=True)
class QueueSettings:
    globs: tuple[str, ...] = ()

    @classmethod
    def parse(cls, queues: object) -> "QueueSettings":
        return cls(() if queues is None else tuple(parsing.items("queues", queues)))

    def names(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in self.globs)
