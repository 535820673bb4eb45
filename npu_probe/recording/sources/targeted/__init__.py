"""What the user singles out: saved values, traced functions, watched memory, stages and fused kernels."""
