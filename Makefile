PYTHON ?= python3
# Modules are compiled as they are first used, and the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

PYTEST = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 .venv/bin/pytest -q -n 2 --dist loadfile

.PHONY: demo docs update-docs lint test test-slow test-all benchmarks
.NOTPARALLEL:

demo: .venv-demo/installed
	.venv-demo/bin/misclick demo --out demo-report

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/installed
	.venv/bin/mkdocs build --strict

# Rewrites the manual's stale Output blocks.
update-docs: .venv/installed
	UPDATE_DOCS=1 .venv/bin/pytest -q tests/test_docs.py -k "print_their_output and not released"

test: lint
	$(PYTEST) -m "not slow"

test-slow: .venv/installed
	$(PYTEST) -m slow

test-all: test docs test-slow

benchmarks: .venv/installed
	.venv/bin/python benchmarks/run.py

# The demo has an environment of its own, without PyTorch.
.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q --no-compile torch==2.13.0
	.venv/bin/pip install -q --no-compile -e '.[dev]'
	touch $@
