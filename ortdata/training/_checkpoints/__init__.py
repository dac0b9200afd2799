"""Everything that a trainer stores, and reads back."""
