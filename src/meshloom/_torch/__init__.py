"""PyTorch modules as JAX functions. Only this package imports PyTorch."""
