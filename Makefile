# Each target installs what it needs into .venv first. ARGS goes to the last command: make run ARGS="knn --preset full"
PYTHON ?= python3
BIN := .venv/bin

# The newest CUDA that the driver runs, as a major version; empty without a driver.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Za-z ]* Version: *\([0-9]*\).*/\1/p' | head -n 1)
ifeq ($(DRIVER_CUDA),)
  TARGET := cpu
else ifeq ($(shell test $(DRIVER_CUDA) -ge 13 && echo yes),yes)
  TARGET := cu13
else ifeq ($(DRIVER_CUDA),12)
  TARGET := cu12
else
  $(error This NVIDIA driver runs CUDA $(DRIVER_CUDA); warpbook needs one for CUDA 12 or later)
endif

# PyTorch's wheel on PyPI is built for CUDA 13, so with CUDA 12 the tests that use it skip.
LOCK := $(if $(filter cu12,$(TARGET)),requirements-cu12.lock,requirements.lock)
EXTRAS_run := $(filter-out cpu,$(TARGET))
EXTRAS_lab := $(EXTRAS_run) lab
EXTRAS_test := $(or $(EXTRAS_run),compile) dask sklearn test $(if $(filter cu12,$(TARGET)),,peers)
comma := ,
commas = $(subst $() $(),$(comma),$(strip $(1)))

.PHONY: run test test-lowest test-clients lab reference lock

run: .venv/installed-$(TARGET)-run
	$(BIN)/warpbook run $(ARGS)

test: .venv/installed-$(TARGET)-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

# These two need uv, and each has an environment of its own under SCRATCH.
SCRATCH ?= .venv/scratch
scratch_install = uv pip install --quiet --python $(SCRATCH)/$(1)/bin/python

# The oldest Python, and the oldest release of each dependency, that pyproject.toml allows. The test tools are current.
test-lowest:
	uv venv --quiet --clear --python 3.11 $(SCRATCH)/lowest
	uv pip compile pyproject.toml --quiet --python-version 3.11 --resolution lowest-direct \
	  $(addprefix --extra ,$(filter-out test,$(EXTRAS_test))) -o $(SCRATCH)/lowest/versions.txt
	$(call scratch_install,lowest) --constraint $(SCRATCH)/lowest/versions.txt --editable ".[$(call commas,$(EXTRAS_test))]"
	$(SCRATCH)/lowest/bin/pytest $(ARGS)

# The current releases of libraries that use Faiss, on warpbook.faiss; and UMAP and scanpy, on warpbook.sklearn.
test-clients:
	uv venv --quiet --clear --python $(PYTHON) $(SCRATCH)/clients
	$(call scratch_install,clients) --editable ".[$(call commas,$(EXTRAS_run) test)]" \
	  faiss-cpu datasets langchain-community llama-index-vector-stores-faiss \
	  pytorch-metric-learning scanpy sentence-transformers txtai umap-learn
	$(SCRATCH)/clients/bin/pytest tests/faiss/test_clients.py tests/sklearn/test_clients.py $(ARGS)

# The API reference, from the docstrings.
reference: .venv/installed-$(TARGET)-test
	$(BIN)/pip install --quiet pdoc
	$(BIN)/pdoc --docformat google --output-directory build/reference warpbook $(addprefix warpbook.,torch faiss sklearn cluster bench)

lab: .venv/installed-$(TARGET)-lab
	$(BIN)/jupyter lab notebooks $(ARGS)

.venv/installed-$(TARGET)-%: pyproject.toml $(LOCK)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint $(LOCK) --editable ".$(if $(EXTRAS_$*),[$(call commas,$(EXTRAS_$*))])"
	touch $@

# Needs uv. Keeps the pinned versions where it can; ARGS=--upgrade moves them on.
COMPILE_LOCK := uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-header --no-annotate \
  --extra dask --extra lab --extra sklearn --extra test
lock:
	$(COMPILE_LOCK) --extra cu13 --extra compile --extra peers -o requirements.lock $(ARGS)
	$(COMPILE_LOCK) --extra cu12 -o requirements-cu12.lock $(ARGS)
