"""What `lower-to-loops` is made of."""
