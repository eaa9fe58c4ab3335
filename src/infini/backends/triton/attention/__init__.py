"""Attention: one kernel for prefill and decode, and those that append keys and join splits."""

from infini.backends.triton.attention import operators as operators
