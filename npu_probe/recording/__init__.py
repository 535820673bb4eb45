"""The Probe and its sources: operators, modules and gradients."""
