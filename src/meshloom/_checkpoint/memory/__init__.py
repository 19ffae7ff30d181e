"""Snapshots: a run's newest state, in memory that outlives its processes."""
