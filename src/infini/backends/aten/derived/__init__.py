"""Operators that are ATen's own. Their contracts are derived from the installed torch's schemas.

This module does not import torch. The others do, and load when such a name is first used.
"""

import functools
from pathlib import Path


@functools.cache
def names() -> frozenset[str]:
    """The operators whose slot 8 is ATen's overload. `contracts/pytorch.py` declares a few."""
    return frozenset(Path(__file__).with_name("names.txt").read_text("ascii").split())
