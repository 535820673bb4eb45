"""Writes a dump's values in the formats of other tools."""
