"""Passes that rewrite the program of one device into one that is cheaper to split."""
