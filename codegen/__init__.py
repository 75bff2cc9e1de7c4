"""From loop IR to C, objects and packages."""
