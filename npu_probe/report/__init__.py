"""Presents dumps and results."""
