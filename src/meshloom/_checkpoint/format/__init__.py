"""What a checkpoint's files hold: the manifest, and arrays in chunks."""
