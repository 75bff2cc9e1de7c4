"""What the public names and the commands do."""
