"""Dtypes, tensor descriptions, signatures, contracts and settings: what all else builds on."""
