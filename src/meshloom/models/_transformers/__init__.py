"""Any other causal language model of Transformers, through PyTorch."""
