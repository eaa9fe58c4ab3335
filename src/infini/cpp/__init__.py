"""The operators for programs in C and C++."""

from pathlib import Path

PREFIX = Path(__file__).resolve().parent / "prefix"
"""Holds `include` and `lib`, as an installation of the C++ InfiniOps and InfiniRT would."""
