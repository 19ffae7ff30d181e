"""The checkpoints of a run: their order, their one writer, and which are kept."""
