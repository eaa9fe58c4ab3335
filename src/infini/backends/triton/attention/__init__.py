"""Attention. One kernel serves prefill and decode, and others append keys and merge splits."""

from infini.backends.triton.attention import operators as operators
