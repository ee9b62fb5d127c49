.PHONY: sweep

# SWEEP takes model types and flags: make sweep SWEEP="--from-disk llama"
sweep: setup ## Score a tiny model of every causal-LM class in transformers
	$(PYTHON) -m tests.model.sweep $(SWEEP)
