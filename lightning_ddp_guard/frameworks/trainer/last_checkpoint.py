"""`stopped.ckpt`: the work so far, saved before the guard's error leaves the Trainer."""

from contextlib import ExitStack

from lightning_ddp_guard.core.status import Wait
from lightning_ddp_guard.core.text import without_secrets
from lightning_ddp_guard.engine import soundness
from lightning_ddp_guard.engine.stage import GuardedStage
from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer
from lightning_ddp_guard.peers import codec
from lightning_ddp_guard.report import folder
from lightning_ddp_guard.taps.patches import replaced

_NONE, _UNWANTED = "-", "unwanted"


def save(trainer: Trainer, stage: GuardedStage, has_stepped: bool) -> None:
    """On every rank, once they have all heard the verdict. Nothing that goes wrong here hides that."""
    report, peers = stage.report, stage.peers
    with ExitStack() as claims:

        def choose(texts: list[str]) -> str:
            """On rank 0. Ranks may differ in their steps and callbacks, and must still act alike."""
            if _UNWANTED in texts:
                return _NONE
            try:
                reason = soundness.why_not_sound([codec.decode(text, soundness.Weights) for text in texts])
                resumed = str(trainer.ckpt_path or "")
                place = folder.place_for_a_checkpoint(report.folder, report.document, resumed)
                if not reason:
                    return claims.enter_context(place)
            except Exception as error:
                reason = f"the weights or the folder cannot be read ({type(error).__name__})"
            report.say(f"no checkpoint was saved: {reason}.")
            return _NONE

        own = _weights(stage) if has_stepped and trainer.checkpoint_callbacks else _UNWANTED
        path = peers.meet("stop", own, choose, Wait.AS_THE_JOB_WOULD) if peers.can_meet() else None
        if path is None or path == _NONE:
            return
        fault = _write(trainer, path)
        # A launcher ends rank 0 as soon as another rank has raised.
        fault = peers.meet("saved", fault, max, Wait.AS_THE_JOB_WOULD) or fault
    if fault != _NONE:
        report.say(f"warning: the checkpoint {path} could not be saved ({fault}).")
        return
    report.note("run", report.document.sections["run"] | {"checkpoint": without_secrets(path, path)})
    report.say(f"the work so far is saved. After the fix, resume with: trainer.fit(..., ckpt_path={path!r})")


def _weights(stage: GuardedStage) -> str:
    try:
        return codec.encode(soundness.read(stage.job))
    except Exception:  # as on a full device
        return _NONE


def _write(trainer: Trainer, path: str) -> str:
    try:
        # Rank 0 would never come to the barrier after a failed write.
        with replaced(trainer.strategy, "barrier", lambda *_, **__: None):
            trainer.save_checkpoint(path)
    except Exception as error:
        return type(error).__name__
    return _NONE
