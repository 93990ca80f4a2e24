"""When to audit, whom to ask, and when to stop. A driver calls `GuardedStage`; checks extend `Observer` and `Repair`."""
