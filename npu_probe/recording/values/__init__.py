"""What tensors hold: which contents are new, which call made them, and how they are measured."""
