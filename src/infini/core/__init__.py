"""Tensors, contracts, slots and plans: what every back end builds on. Internal."""
