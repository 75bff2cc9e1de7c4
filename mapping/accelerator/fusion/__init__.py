"""The mathematics of running several layers together, a stripe at a time."""
