PYTHON ?= python3
VENV ?= .venv
PLUGIN_VENV ?= $(VENV)/vllm
DIST ?= ../infini-ops-dist
export PROMPT = Why is the sky blue?
BIN = $(VENV)/bin
# Each worker takes a stretch of neighbouring tests, which share their kernels and fixtures.
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
LINT = $(BIN)/ruff check . && $(BIN)/ruff format --check . && $(BIN)/mypy \
	&& $(BIN)/python scripts/generate.py --check
BUILD_INPUTS = pyproject.toml setup.py src/infini/cpp/generated_headers.txt \
	$(wildcard src/infini/runtime/*/*.[ch] src/infini/cpp/*/*.[ch] src/infini/cpp/*.py) \
	$(wildcard src/infini/cpp/prefix/include/infini/*_c.h)
OLDEST_LLVMLITE := $(shell sed -n 's/.*"llvmlite>=\([0-9.]*\).*/\1/p' pyproject.toml)
LLVMLITE = $(VENV)/llvmlite-$(OLDEST_LLVMLITE)

# Tests start many processes, and without bytecode each would compile torch's sources anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-llvmlite test-install test-vllm test-arm test-gpu fuzz soak \
	wheels lint format generate

run: $(VENV)/.models
	$(BIN)/infini generate "$$PROMPT"

# mypy uses one core, and for most of a minute when it has no cache, so the tests do not wait.
test: $(VENV)/.dev
	($(LINT)) & $(PYTEST) $(ARGS); tested=$$?; \
		wait $$! && exit $$tested; echo "The checks of make lint failed, above." >&2; exit 1

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

# Every kernel is compiled for every target, and every operator runs on this processor's.
test-llvmlite: $(VENV)/.dev $(LLVMLITE)/.installed
	PYTHONPATH=$(abspath $(LLVMLITE)) $(PYTEST) -m "" tests/backends/cpu/test_targets.py \
		tests/backends/test_cases.py::test_strided_arrays_with_guard_bytes \
		tests/jit/test_accuracy.py tests/jit/test_images.py \
		-k "not (test_the_cores or transposed or reversed or triton)" $(ARGS)

test-install: $(VENV)/.dev
	$(BIN)/python scripts/check_install.py $(ARGS)

test-vllm: $(PLUGIN_VENV)/.vllm
	$(PLUGIN_VENV)/bin/pytest -q tests/vllm $(ARGS)

# Under QEMU, also on an AArch64 host, which is only one of the processors that it emulates.
test-arm: $(VENV)/.dev
	$(BIN)/python scripts/check_aarch64.py $(ARGS)

# With the torch and Triton that $(PYTHON) already has. It needs no network.
test-gpu:
	$(PYTHON) scripts/gpu_report.py $(ARGS)

fuzz: $(VENV)/.dev
	$(BIN)/python scripts/fuzz.py $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python scripts/soak.py $(ARGS)

wheels:
	$(PYTHON) scripts/build_wheels.py $(DIST) $(ARGS)

lint: $(VENV)/.dev
	$(LINT)

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

generate: $(VENV)/.dev
	$(BIN)/python scripts/generate.py
	$(BIN)/python scripts/public_surface.py --update

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.models: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[models]"
	touch $@

$(LLVMLITE)/.installed: | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade --target $(@D) llvmlite==$(OLDEST_LLVMLITE)
	touch $@

# The generated files list the ATen operators of this version of torch.
$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@ $(VENV)/.models

# vLLM takes 9 GB and brings its own torch. uv installs it several times faster than pip does.
$(PLUGIN_VENV)/bin/uv:
	$(PYTHON) -m venv $(PLUGIN_VENV)
	$(PLUGIN_VENV)/bin/pip install --quiet uv

# Both environments use the libraries that are built in src, and those go on naming the main one.
$(PLUGIN_VENV)/.vllm: $(BUILD_INPUTS) tests/vllm/requirements.txt | $(PLUGIN_VENV)/bin/uv
	INFINI_OPS_PYTHON="$(abspath $(BIN)/python)" $(PLUGIN_VENV)/bin/uv pip install --quiet \
		--no-cache --python $(PLUGIN_VENV) --requirements tests/vllm/requirements.txt \
		--editable ".[vllm]" --reinstall-package infini-ops
	touch $@
