OLDEST = .venv-oldest
# Triton 3.6's interpreter fails on NumPy 2.4.
OLDEST_VERSIONS = 'torch==2.11.*' 'triton==3.6.*' 'transformers==5.17.*' 'numpy<2.4'

.PHONY: test-oldest

# TESTS narrows the run: make test-oldest TESTS=tests/op
test-oldest: $(OLDEST)/.development ## Run the tests under the oldest supported torch, triton and transformers
	$(OLDEST)/bin/python -m pytest $(TESTS)

$(OLDEST)/.development: pyproject.toml
	python3 -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]' $(OLDEST_VERSIONS)
	touch $@
