from lightning_ddp_guard.checks.hangs.observe import EpochLengths, StageEnd
from lightning_ddp_guard.checks.hangs.pace import Timings
from lightning_ddp_guard.checks.hangs.repair import EvenEpochs
from lightning_ddp_guard.checks.hangs.running_out import RunningOut
from lightning_ddp_guard.checks.hangs.stops import Stops
from lightning_ddp_guard.checks.hangs.unused import MissingGradients
from lightning_ddp_guard.engine.plan import Family

FAMILY = Family(observers=(RunningOut, EpochLengths, Stops, MissingGradients, StageEnd, Timings), repairs=(EvenEpochs,))
