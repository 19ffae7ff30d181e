"""The loop, and what it says about itself."""
