"""`meshloom launch`. Nothing here imports JAX, but a spare that is about to become a rank."""
