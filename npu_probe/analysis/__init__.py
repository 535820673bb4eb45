"""Pairs two runs, measures their differences, and finds where those begin."""
