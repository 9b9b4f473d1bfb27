PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := -m pytest --numprocesses 2 --dist loadfile $(PYTEST_ARGS)

.PHONY: demo test test-vision check bench

demo: .venv/.base
	$(BIN)/modinspect trace sample_models/model.pt

test: .venv/.dev
	$(BIN)/python $(PYTEST)

# The tests that need torchvision and timm, which do not import beside the CPU build of torch 2.13.
test-vision: .venv-vision/.dev
	.venv-vision/bin/python $(PYTEST) -m vision

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m compileall -q modinspect
	for name in tracing startup reading linting fake scaling; do $(BIN)/python -m benchmarks.$$name || exit; done

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	$(BIN)/python -m compileall -q modinspect
	touch $@

.venv/.dev: .venv/.base
	$(PIP) --editable '.[dev,hf]'
	touch $@

.venv/.bench: .venv/.base
	$(PIP) --editable '.[bench,hf]'
	touch $@

.venv-vision/.dev: pyproject.toml
	$(PYTHON) -m venv .venv-vision
	.venv-vision/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 --editable '.[dev,hf,timm]'
	touch $@
