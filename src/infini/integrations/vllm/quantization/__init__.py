"""Quantised weights: those that are rounded on load, and those of a quantised checkpoint."""
