"""What every judge of numbers shares: the rounding of each dtype, what each operator is, and non-finite values."""
