"""What tensor-parallel peers were given."""

from collections.abc import Sequence
from dataclasses import replace

from lightning_ddp_guard.checks.sampling.judges.peers import judge_inputs
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.judge import Settings
from lightning_ddp_guard.core.line import location
from lightning_ddp_guard.core.ranks import agree
from lightning_ddp_guard.preflight.record.records import ProcessRecord


def _first_batches(record: ProcessRecord) -> str:
    logs = (log for log in record.loaders if log.passes and not log.validates)
    return "".join(batch.collated or "" for log in logs for batch in log.passes[0][:1]) or str(record.inputs[:1])


def loaded_alike(peers: Sequence[ProcessRecord]) -> bool:
    return agree(map(_first_batches, peers))


def findings(peers: Sequence[ProcessRecord]) -> list[Finding]:
    given = [replace(peer.peer_input, batch=_first_batches(peer)) for peer in peers if peer.peer_input]
    job = peers[0].job
    outcomes = judge_inputs(given, Settings(words=job.words)) if len(given) == len(peers) else ()
    found = (outcome for outcome in outcomes if isinstance(outcome, Finding))
    return [replace(f, stage="parity", location=f.location or location(job.training_step)) for f in found]
