"""What Dynamo traces in place of the launcher's functions. It may not look into `hooks`."""

from typing import Any


def run_calls(calls: Any, /) -> None:
    for function, *arguments in calls:
        function(*arguments)
