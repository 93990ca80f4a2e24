"""When to audit, whom to ask, and when to stop. Drivers call `GuardedStage`; checks extend `Observer`, `Repair`."""
