"""Operators that ATen implements, with contracts derived from the installed torch's schemas.

This module does not import torch. The package's other modules do, so they are loaded only when one
of these operators is first used.
"""

import functools
from pathlib import Path


@functools.cache
def names() -> frozenset[str]:
    """Returns the names of the operators whose slot 8 calls an ATen overload.

    `contracts/pytorch.py` declares the contracts of a few of them.
    """
    return frozenset(Path(__file__).with_name("names.txt").read_text("ascii").split())
