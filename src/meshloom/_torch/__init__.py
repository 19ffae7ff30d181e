"""PyTorch modules as JAX functions. Only this package and `models/_transformers` import PyTorch, on first use."""
