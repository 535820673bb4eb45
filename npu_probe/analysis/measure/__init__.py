"""The third stage: what is known of two paired runs before any value is judged."""
