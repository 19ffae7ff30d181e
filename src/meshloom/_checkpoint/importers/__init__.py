"""Other libraries' checkpoints, as named arrays."""
