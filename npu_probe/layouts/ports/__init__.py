"""Two implementations of one model: which weights are the same, and how to get one's values from the other's."""
