"""Timing small loops on this machine, to learn its peaks and to fit the constants of the CPU's cost model."""
