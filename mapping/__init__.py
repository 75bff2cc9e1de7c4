"""Loop mapping: plain Python and numpy, no IR."""
