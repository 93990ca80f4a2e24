from lightning_ddp_guard.checks.queues.observe import HeldTensors
from lightning_ddp_guard.engine.plan import Family

FAMILY = Family(observers=(HeldTensors,))
