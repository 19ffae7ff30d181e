"""What outlives a rank, and what a rank tells its launcher."""
