"""`docs/rules.md`, made from the rules' docstrings and examples."""

from lightning_ddp_guard.core.rule import RULES

_INTRODUCTION = """# Rules

<!-- Made by `make docs` from the rules' docstrings and each family's examples.md. Edit those. -->

An **error** is measured, and wrong whatever was meant. A **warning** is measured, and seldom meant. A **note** is
worth knowing, and goes to the report only. `ddp-guard explain RULE` prints the same text.

In the examples, `guard` is this package, and a function that takes `self` is a method of `model`, a LightningModule.

| Rule | Callback | Loops | Repair | Fires when |
|---|---|---|---|---|
"""


def markdown() -> str:
    rules = sorted(RULES.values(), key=lambda rule: (rule.family == "parity", rule.family))
    rows = [
        f"| [`{rule.id}`](#{rule.id}) | `{rule.family}` | {'Trainer' if rule.needs_trainer else 'any'} |"
        f" {'yes' if rule.repairable else ''} | {rule.summary()} |\n"
        for rule in rules
    ]
    return _INTRODUCTION + "".join(rows) + "".join(f"\n## {rule.id}\n\n{rule.page()}\n" for rule in rules)
