"""The program of each device: operations on tiles, and the moves between them."""
