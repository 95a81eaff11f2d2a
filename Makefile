PYTHON ?= python3.15
# The peers deepinv (through h5py), dynamax (through dm-tree) and scikit-image have no wheels for Python 3.15.
PEER_PYTHON ?= python3.14
# Holds the public benchmark data (see docs/benchmarks.md).
DATA_DIRECTORY ?=
BIN := .venv/bin

.PHONY: demo test lint docs bench

demo: .venv/installed
	$(BIN)/pai-torch demo --output-directory outputs/demo --force

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet --doctree-dir build/doctrees docs build/docs

bench: .venv/installed-bench .venv-3.14/installed
	$(BIN)/python -m benchmarks.mixture
	$(BIN)/python -m benchmarks.network_speed
	$(BIN)/python -m benchmarks.large_photograph
	$(BIN)/python -m benchmarks.trained_prior
	$(BIN)/python -m benchmarks.inference_calibration
	for name in network_uncertainty filtering_speed optimization_regret optimization_speed agents; do \
		$(BIN)/python -m benchmarks.$$name || exit; done
	$(BIN)/python -m benchmarks.sweep
ifeq ($(DATA_DIRECTORY),)
	@echo "Skipped the other benchmarks: they need DATA_DIRECTORY (see docs/benchmarks.md)."
else
	for name in nist uci_gp regression_speed inference_speed uci_networks network_training_speed; do \
		$(BIN)/python -m benchmarks.$$name --data-directory "$(DATA_DIRECTORY)" || exit; done
	$(BIN)/python -m benchmarks.cifar_calibration --data-directory "$(DATA_DIRECTORY)"
	$(BIN)/python -m benchmarks.cifar_peers --data-directory "$(DATA_DIRECTORY)"
	.venv-3.14/bin/python -m benchmarks.photographs --data-directory "$(DATA_DIRECTORY)"
endif

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[demo,dev,docs]"
	touch $@

.venv/installed-bench: .venv/installed
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	touch $@

.venv-3.14/installed: setup.cfg
	$(PEER_PYTHON) -m venv .venv-3.14
	.venv-3.14/bin/python -m pip install --quiet --only-binary :all: "deepinv>=0.5.0" opencv-python-headless scikit-image \
		diffusers dynamax imagecodecs rich scikit-learn scipy
	touch $@
