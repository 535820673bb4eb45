"""Makes twins of a port and its original: two models that differ in names, fused modules and conventions."""
