"""Seeded random steps, each compared with one device. `python tests/random_steps COUNT` runs many."""
