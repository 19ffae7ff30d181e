"""Which device holds which tile: meshes, layouts, formats and patterns."""
