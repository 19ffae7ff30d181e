"""A traced program as a graph: reading it, the factors of each operation, and replaying it."""
