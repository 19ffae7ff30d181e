"""Where devices physically are, and which replica runs on which."""
