"""Python versions of the launcher's functions for Dynamo to trace. They cannot be in `hooks`, which
Dynamo skips."""

from typing import Any


def run_calls(calls: Any, /) -> None:
    for function, *arguments in calls:
        function(*arguments)
