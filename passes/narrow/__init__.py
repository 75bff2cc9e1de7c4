"""Keeping weights narrow, and making them so."""
