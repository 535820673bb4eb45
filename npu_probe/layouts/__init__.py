"""Brings runs of different shapes into one. `compare` and a following run both use it, so it lies below them."""
