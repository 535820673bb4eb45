"""A small transformer with a planted bug. Its lines count as a user's source."""
