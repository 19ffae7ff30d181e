"""Passes that decide where each value is. They choose among the splits that the rules allow."""
