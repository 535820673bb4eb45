"""Tensor to Summary: a native kernel on the CPU, torch operators on any device."""
