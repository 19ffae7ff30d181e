"""Batches on their way to the devices, and results on their way back."""
