"""The `torch.compile` backend. It opens probes, so it stands above them; `sources/compiled/` makes its records."""
