"""Aligns the traces that `NPUGraph.debug_dump` writes. docs/reference/ascend.md gives the rules. It needs no torch."""
