"""The time and the memory that a device's program takes."""
