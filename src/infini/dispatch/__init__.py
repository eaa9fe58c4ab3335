"""Binds a call to its contract, checks it, and picks a slot."""
