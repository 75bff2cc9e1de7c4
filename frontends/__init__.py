"""Ways into the `graph` dialect."""
