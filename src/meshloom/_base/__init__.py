"""What every package needs: paths, counts, sizes as text, signals."""
