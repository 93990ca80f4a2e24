from lightning_ddp_guard.checks.hangs.observe import EpochLengths, StageEnd
from lightning_ddp_guard.checks.hangs.repair import EvenEpochs
from lightning_ddp_guard.engine.plan import Family

FAMILY = Family(observers=(EpochLengths, StageEnd), repairs=(EvenEpochs,))
