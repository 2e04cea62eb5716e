# uv creates the environments. It finds or downloads the Python version in .python-version.
# To use another interpreter, such as JetPack's: make install PYTHON=/usr/bin/python3
PYTHON ?= $(shell cat .python-version)
UV ?= $(or $(shell command -v uv),.venv-uv/bin/uv)
PYTEST_OPTIONS := -n 2 --dist loadfile
FEDERATION_TESTS := tests/training/test_federation.py
BASE_TESTS := tests/runtime tests/cli tests/export/test_bundle.py tests/test_readme.py

.PHONY: install demo test test-base lint types docs

install: .venv/base.stamp

demo: .venv/base.stamp
	.venv/bin/fvedge demo

test: .venv/dev.stamp .venv-federation/federation.stamp
	.venv/bin/pytest $(PYTEST_OPTIONS) --ignore $(FEDERATION_TESTS)
	.venv-federation/bin/pytest $(FEDERATION_TESTS)

# The device install: no extras, so nothing holds a library back.
test-base: .venv-base/test.stamp
	.venv-base/bin/pytest $(PYTEST_OPTIONS) $(BASE_TESTS)

lint: .venv/dev.stamp
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports

types: .venv/dev.stamp
	.venv/bin/mypy

docs: .venv/dev.stamp
	.venv/bin/python docs/generate_api.py

.venv/base.stamp .venv/dev.stamp: pyproject.toml | .venv/pyvenv.cfg
.venv-base/test.stamp: pyproject.toml | .venv-base/pyvenv.cfg
.venv-federation/federation.stamp: pyproject.toml | .venv-federation/pyvenv.cfg

.venv/dev.stamp: EXTRAS := [dev]
.venv-base/test.stamp: EXTRAS := [test]
.venv-federation/federation.stamp: EXTRAS := [federation,test]

%.stamp:
	$(UV) pip install --python $(@D) --editable '.$(EXTRAS)'
	touch $@

%/pyvenv.cfg: | $(UV)
	@$(UV) venv --seed --python $(PYTHON) $(@D) || \
	{ echo "Python $(PYTHON) is required: install it from https://www.python.org/downloads/, then run make again." >&2; exit 1; }

.venv-uv/bin/uv:
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv
