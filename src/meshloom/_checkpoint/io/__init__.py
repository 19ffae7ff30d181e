"""Saving and restoring one checkpoint, on a disk or in an object store."""
