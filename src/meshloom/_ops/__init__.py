"""What a step calls. All of it is plain JAX on one device."""
