"""Passes that put a device's program in order."""
