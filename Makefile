BACKBONES ?=
PROFILE ?= $(if $(and $(BACKBONES),$(filter check,$(MAKECMDGOALS))),paper,demo)
DATA ?=
SEED ?=
OUT ?=
GPUS ?=
SET ?=
SWEEP ?=
CASES ?=
PARTS ?=
WHEELS ?=
REHEARSE ?=
PYTHON ?= python3

# Use the active environment if it has the package; otherwise make one in .venv.
ifeq ($(shell $(PYTHON) -c "import importlib.metadata as m; m.version('georeason'); print('yes')" 2>/dev/null),yes)
PY := $(PYTHON)
else
PY := .venv/bin/python
INSTALLED := .venv/installed
endif

# Recipes read these from the environment, so spaces and quotes in a path stay text.
export PROFILE BACKBONES DATA SEED OUT GPUS SWEEP CASES PARTS WHEELS

TABLES := reproduce-table2 reproduce-table3 reproduce-table4 reproduce-remotezero reproduce-geosolver reproduce-all
.PHONY: help $(TABLES) check lab test test-quick lint bench check-gpu gpu-wheels
CHECK_GPU = -m georeason.cli bench --out "$${OUT:-outputs}" --gpu --parts "$$PARTS" $(if $(REHEARSE),--rehearse)

help:
	@echo "make reproduce-table2   data, baseline, SFT, GRPO, then Table 2"
	@echo "make reproduce-table3   SFT only, GRPO only, and both"
	@echo "make reproduce-table4   GRPO without the tag reward, without the relation reward, and our variant"
	@echo "make reproduce-remotezero  label-free GRPO against a crop verifier, for six rounds"
	@echo "make reproduce-geosolver   GeoPRM, Tree-GRPO and test-time search on six tasks"
	@echo "make reproduce-all      all of the above"
	@echo "make check              confirm that BACKBONES will train, with the paper profile's settings unless PROFILE is set"
	@echo "make lab                open the notebooks in JupyterLab"
	@echo "make test               the tests, and the notebooks on the smoke profile"
	@echo "make test-quick         the tests that are not marked slow, in about a minute"
	@echo "make lint               ruff, mypy, and the layers of the library"
	@echo "make bench              time training and search beside TRL and transformers; CASES picks some"
	@echo "make check-gpu          speed, memory and agreement at the papers' true shapes, on random weights; PARTS picks some"
	@echo "make gpu-wheels         download what 'make check-gpu WHEELS=wheels' needs on a machine with no network"
	@echo
	@echo "PROFILE=demo            smoke, demo, nwpu or paper"
	@echo "BACKBONES='a b'         names in params/backbones, Hub names, folders, or all"
	@echo "DATA=path               an examples file, the NWPU VHR-10 folder, or a folder of grounding sets"
	@echo "SEED=0  OUT=outputs     the training seed or seeds, and where everything is written"
	@echo "GPUS=1                  processes to train with: one for each GPU, or on the CPU if there is none"
	@echo "SET='name=value ...'    any setting of docs/settings.md"
	@echo "SWEEP='name=a,b,c ...'  a run for each value, then one table and one plot that compare them"

$(TABLES): reproduce-%: $(INSTALLED)
	@$(PY) -m georeason.cli reproduce $* "profile=$$PROFILE" "data=$$DATA" "seed=$$SEED" "out=$$OUT" "gpus=$$GPUS" $(SET) \
		--backbones "$$BACKBONES" --sweep "$$SWEEP"

check: $(INSTALLED)
	@$(PY) -m georeason.cli check "profile=$$PROFILE" "data=$$DATA" "out=$$OUT" $(SET) --backbones "$$BACKBONES"

lab: $(INSTALLED)
	$(PY) -m jupyterlab --allow-root --LabApp.default_url=/lab/tree/notebooks

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(PY) -m pytest --nbmake --numprocesses 2 --dist loadgroup --no-loadscope-reorder

test-quick: $(INSTALLED)
	OMP_NUM_THREADS=1 $(PY) -m pytest -m "not slow" --numprocesses 2 --dist loadgroup tests

lint: $(INSTALLED)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -c 'from importlinter.cli import lint_imports_command as check; check()' --no-cache

bench: $(INSTALLED)
	@$(PY) -m georeason.cli bench --out "$${OUT:-outputs}" --cases "$$CASES" --images "$$DATA"

# With WHEELS, it needs no network and installs nothing: it uses the machine's own torch, and these beside it.
check-gpu: $(if $(WHEELS),,$(INSTALLED))
ifdef WHEELS
	@site=$$(mktemp -d) && trap 'rm -rf "$$site"' EXIT && \
		$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target "$$site" "$$WHEELS"/*.whl && \
		PYTHONPATH="$(CURDIR)/lib:$$site" $(PYTHON) $(CHECK_GPU)
else
	@$(PY) $(CHECK_GPU)
endif

gpu-wheels: $(INSTALLED)
	$(PY) -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 --dest "$${WHEELS:-wheels}" \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --requirement gpu-wheels.txt

# driver.py picks the build of torch that this machine's driver can run.
.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint requirements.lock --editable ".[dev]" \
		$$($(PYTHON) lib/georeason/support/driver.py)
	touch $@
