"""A program that loads a library and reports what is wrong with each schema expected of it.

The check needs its own process, because loading cannot be undone and a library that does not match
this torch can crash. The program is run by path and imports nothing from InfiniOps, because the
parent process may be waiting for it in the middle of importing InfiniOps.
"""

import importlib
import json
import os
import sys
from typing import Any

NOT_REGISTERED = "the library does not register"
DIFFERS = "the schema differs"


def problem(torch: Any, declared: str, key: str) -> str | None:
    try:
        schema = torch._C.parse_schema(declared)
    except RuntimeError as error:
        return f"the schema cannot be parsed: {str(error).strip().splitlines()[0]}"
    name = ".".join(filter(None, (schema.name, schema.overload_name)))
    try:
        actual = torch._C._get_schema(schema.name, schema.overload_name)
    except RuntimeError:
        return f"{NOT_REGISTERED} {name}"
    if str(actual) != str(schema):
        return f"{DIFFERS}: the library has {actual}"
    if key not in torch._C.DispatchKey.__members__:
        return f"torch has no dispatch key {key!r}"
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
        return f"{name} has no kernel for the dispatch key {key}"
    return None


def main() -> None:
    request = json.load(sys.stdin)
    answer = os.fdopen(os.dup(1), "w")
    # Libraries print when they load, so send stdout to stderr to keep the answer clean.
    os.dup2(2, 1)
    sys.path[:] = request["search_path"]
    torch = importlib.import_module("torch")
    if request["plugin"]:
        importlib.import_module(request["plugin"])
    problems: list[str | None]
    try:
        torch.ops.load_library(request["file"])
    except OSError as error:
        problems = [f"the library cannot be loaded: {error.__cause__ or error}"]
        problems *= len(request["schemas"])
    else:
        problems = [problem(torch, *expected) for expected in request["schemas"]]
    print(f"\n{json.dumps(problems)}", file=answer, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
