"""Passes that turn the records of two runs into views that can be paired."""
