"""Scans whose slices stay on the stages that store them, and the microbatches that flow through those."""
