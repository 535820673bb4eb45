"""A reference run that takes over the values of a recorded one at the edges of modules."""
