"""`infini._rebuild`, which is all that the pickle of an accelerated model names of ours.

Its first argument says what to make. Pickles hold these words and the arguments that follow them,
so neither may ever change, while the code behind them is free to.
"""

import pickle
from collections.abc import Callable
from typing import Any

BUILDERS: dict[str, Callable[..., Any]] = {}
"""Maps each word to the function that makes its object. The modules of this package fill it."""


def rebuild(what: str, *arguments: Any) -> Any:
    if what not in BUILDERS:
        raise pickle.UnpicklingError(f"this pickle holds a {what!r}, which needs a later InfiniOps")
    return BUILDERS[what](*arguments)


rebuild.__module__, rebuild.__name__, rebuild.__qualname__ = "infini", "_rebuild", "_rebuild"
