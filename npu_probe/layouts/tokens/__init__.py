"""Finds the same tokens in two runs that decode, pad, pack or batch them differently."""
