.PHONY: sweep

# SWEEP takes model types and flags: make sweep SWEEP="--from-disk llama"
sweep: setup ## Score a tiny model of every causal-LM class in transformers, held whole and streamed
	$(PYTHON) -m tests.model.sweep $(SWEEP)
	$(PYTHON) -m tests.model.sweep --streamed $(SWEEP)
