PYTHON ?= python3
TORCH = torch==2.13.0

.PHONY: demo test test-gpu bench examples docs

demo: .venv-demo/.ready
	.venv-demo/bin/ddp-guard check --world-size 8 examples/simclr_on_gpus.py; test $$? = 1
	.venv-demo/bin/ddp-guard check --world-size 8 examples/simclr_on_gpus.py --fixed
	.venv-demo/bin/python examples/demo.py

test: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/python -m compileall -q lightning_ddp_guard
	CUDA_VISIBLE_DEVICES= .venv/bin/pytest -q -n 3 --dist worksteal --ignore tests/launchers \
		--ignore tests/parity --ignore tests/examples

# On one card or more. GPU_PYTHON names an environment that has a CUDA build of torch, and this package with pytest.
GPU_PYTHON ?= .venv/bin/python
test-gpu: $(if $(filter .venv/%,$(GPU_PYTHON)),.venv/.ready)
	$(GPU_PYTHON) -m pytest -q -rs tests/gpu/test_real_device.py

bench: .venv/.ready
	.venv/bin/python -m compileall -q lightning_ddp_guard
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

# The guard under real launchers, on whole scripts, on other people's code, and on other versions of Lightning and torch.
# torch and torchvision come from conda-forge, which has matching CPU builds; the rest comes from pip.
# Any of micromamba, mamba and conda will do: make compat CONDA=mamba
CONDA ?= micromamba
COMPAT = launchers scripts manual bolts lightly models oldest newest shipping
compat_test = $(<D)/bin/python -m pytest -q --disable-warnings

.PHONY: compat compat-ci $(COMPAT:%=compat-%)

compat: $(COMPAT:%=compat-%)
compat-ci: compat-launchers compat-scripts compat-bolts compat-lightly

compat-launchers: .venv/.ready
	CUDA_VISIBLE_DEVICES= $(compat_test) -n 2 tests/launchers

compat-scripts: .venv/.ready
	CUDA_VISIBLE_DEVICES= $(compat_test) -n 3 --dist worksteal tests/parity tests/examples

compat-manual: .venv/.ready
	CUDA_VISIBLE_DEVICES= $(compat_test) -n 2 tests/compat/test_manual.py

compat-bolts: .venv-bolts/.built
	$(compat_test) tests/compat/test_bolts.py tests/compat/test_versions.py

compat-lightly: .venv-lightly/.built
	$(compat_test) tests/compat/test_lightly.py

compat-models: .venv-models/.built
	$(compat_test) tests/compat/test_models.py tests/compat/test_accelerate.py tests/compat/test_check.py

compat-oldest compat-newest: compat-%: .venv-%/.built
	$(compat_test) tests/compat/test_versions.py

compat-shipping: .venv-shipping/.built
	test -n "$(CHROMIUM)" || command -v chromium || command -v chromium-browser || \
		(apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core)
	$(compat_test) tests/compat/test_page.py tests/compat/test_install.py

conda_bolts = python=3.11 pytorch-cpu=2.13 'torchvision=0.28=cpu*'
pip_bolts = -e '.[bolts]' lightning==2.6.6

conda_lightly = $(conda_bolts)
pip_lightly = -e . lightning==2.6.6 lightly==1.6.0

conda_models = $(conda_bolts)
pip_models = -e . lightning==2.6.6 timm transformers datasets accelerate

# The floors in pyproject.toml.
conda_oldest = python=3.10 pytorch-cpu=2.4.1 'numpy=1.23'
pip_oldest = -e . lightning==2.2.0 pytorch-lightning==2.2.0 torchmetrics==1.0.0 fsspec==2022.5.0 \
	jinja2==3.0.0 msgspec==0.18.6 rich==13.0.0 typing-extensions==4.8.0 wrapt==1.15.0 xxhash==3.0.0 'setuptools<82'

conda_newest = python=3.13 pytorch-cpu
pip_newest = -e .

conda_shipping = python=3.11 pytorch-cpu=2.13
pip_shipping = -e . build playwright

.venv-%/.built: pyproject.toml Makefile
	rm -rf .venv-$*
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/.venv-$* --channel conda-forge pip $(conda_$*)
	.venv-$*/bin/python -m pip install --quiet --root-user-action=ignore $(pip_$*) pytest hypothesis
	touch $@
