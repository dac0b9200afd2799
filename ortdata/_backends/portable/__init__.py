"""Standard operators alone, for any runtime."""
