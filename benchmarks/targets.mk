OLDEST = .venv-oldest
# Triton 3.6's interpreter fails on NumPy 2.4.
OLDEST_VERSIONS = 'torch==2.11.*' 'triton==3.6.*' 'transformers==5.17.*' 'numpy<2.4'

.PHONY: test-oldest

# TESTS narrows the run: make test-oldest TESTS=tests/op
test-oldest: $(OLDEST)/.development ## Run the tests under the oldest supported torch, triton and transformers
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest $(TWO_WORKERS) $(TESTS)

$(OLDEST)/.development: pyproject.toml
	python3 -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]' $(OLDEST_VERSIONS)
	touch $@

.PHONY: bench wheels performance-page

RESULTS ?= benchmarks/results/cpu

bench: setup ## Run the benchmarks on this machine's CPU, into RESULTS
	$(INSTALL) --editable '.[bench]'
	CUDA_VISIBLE_DEVICES= $(PYTHON) -m pytest benchmarks --benchmark-only --results=$(RESULTS)

wheels: | $(PYTHON) ## Fill .wheels for `python -m benchmarks` on a machine with no network
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: --platform any \
		--requirement benchmarks/wheels.txt --dest .wheels

performance-page: setup ## Make the tables and the plot of docs/performance.md from benchmarks/results
	$(PYTHON) -m benchmarks.report
