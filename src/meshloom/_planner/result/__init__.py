"""A plan, as it is shown and saved."""
