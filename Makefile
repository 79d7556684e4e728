PYTHON ?= python3
# Installed first, so that the other packages accept it. Set this to choose another build of torch.
TORCH ?= torch==2.13.0
VENV := .venv
BIN := $(VENV)/bin

export WANDB_MODE := offline
export WANDB_ERROR_REPORTING := false
export WANDB__DISABLE_STATS := true
export MLFLOW_DISABLE_TELEMETRY := true
export MLFLOW_MODEL_CATALOG_URI :=
export HF_HUB_OFFLINE := 1

.PHONY: bytecode environments demo test test-frameworks test-windows lint benchmarks reference

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev bytecode
	$(BIN)/pytest -q -n 2 --dist worksteal

# Where PYTHONDONTWRITEBYTECODE is set, each of the tests' many processes would compile the package anew.
bytecode:
	$(PYTHON) -m compileall -q rlprof_tracking

# The frameworks' pins clash, so each folder of tests has an environment of its own.
FRAMEWORKS := $(patsubst tests/frameworks/%/requirements.txt,%,$(wildcard tests/frameworks/*/requirements.txt))
test-frameworks: $(FRAMEWORKS:%=test-frameworks-%)

test-frameworks-%: .venvs/%/.ready bytecode
	.venvs/$*/bin/pytest -q tests/frameworks/$*

# Not part of CI: it needs Wine and micromamba.
test-windows:
	tests/windows/run

environments: $(VENV)/.dev $(FRAMEWORKS:%=.venvs/%/.ready)

.PRECIOUS: .venvs/%/.ready
.venvs/%/.ready: tests/frameworks/%/*.txt pyproject.toml
	$(PYTHON) -m venv .venvs/$*
	.venvs/$*/bin/pip install -q $(TORCH)
	.venvs/$*/bin/pip install -q -e . pytest pytest-rerunfailures pytest-timeout -r tests/frameworks/$*/requirements.txt
	$(foreach file,$(filter %/without-dependencies.txt,$^),.venvs/$*/bin/pip install -q --no-deps -r $(file))
	touch $@

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: $(VENV)/.dev
	$(BIN)/python docs/reference.py

benchmarks: $(VENV)/.dev .venvs/loops/.ready
	.venvs/loops/bin/python benchmarks/jax_loop.py
	$(BIN)/python benchmarks/span.py
	$(BIN)/python benchmarks/length.py
	$(BIN)/python benchmarks/short_calls.py
	$(BIN)/python benchmarks/many_runners.py
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/trainer_log.py
	$(BIN)/python benchmarks/overhead.py

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --upgrade pip
	$(BIN)/pip install -q $(TORCH)
	touch $@

$(VENV)/.demo: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install -q -e ".[sb3,mlflow,wandb,tensorboard]"
	touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
