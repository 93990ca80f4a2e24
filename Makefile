PYTHON ?= python3
TORCH = torch==2.13.0

.PHONY: demo test bench examples docs

demo: .venv-demo/.ready
	.venv-demo/bin/python examples/demo.py

test: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/pytest -q -n 3 --dist worksteal

bench: .venv/.ready
	.venv/bin/python -m benchmarks

examples: .venv-demo/.ready
	.venv-demo/bin/python examples/measure.py

docs: .venv/.ready
	.venv/bin/ddp-guard rules --markdown > docs/rules.md

.venv/.ready: EXTRAS = dev,examples
.venv-demo/.ready: EXTRAS = examples
.venv/.ready .venv-demo/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH) -e ".[$(EXTRAS)]"
	touch $@

include compat.mk
