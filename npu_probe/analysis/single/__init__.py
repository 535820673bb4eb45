"""Checks of one dump, with no reference: `nan` and `ranks`."""
