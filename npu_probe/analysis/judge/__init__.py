"""The fourth stage: one outcome for each value, and a finding for each difference that rounding does not explain."""
