"""Checks and loads providers that are operators registered with torch's dispatcher."""

import functools
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from infini.backends.linked.providers import Inactive
from infini.core import cache
from infini.core.platforms import Platform

_PROBE = Path(__file__).with_name("schema_probe.py")
_PROBE_SECONDS = 300

Expected = tuple[str, str]
"""A schema, and the dispatch key that must have a kernel."""


@functools.cache
def problems(file: Path, platform: Platform, schemas: tuple[Expected, ...]) -> list[str | None]:
    """Returns what is wrong with each expected schema, as a child process finds it.

    The child takes seconds, so its answer is also cached on disk. An answer in which every schema
    is wrong is not, since the fault may then lie outside the file.
    """
    status = file.stat()
    identity = (str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    key = cache.key_of(
        "problems", identity, schemas, platform.name, torch.__version__, torch.__file__
    )
    if kept := cache.read(key):
        return list(json.loads(kept))
    try:
        found = _probe(file, platform, schemas)
    except Inactive as error:
        return [str(error)] * len(schemas)
    if not all(found):
        cache.write(key, json.dumps(found).encode())
    return found


def _probe(file: Path, platform: Platform, schemas: tuple[Expected, ...]) -> list[str | None]:
    request = {
        "file": str(file),
        "plugin": platform.plugin,
        "schemas": schemas,
        "search_path": list(map(str, sys.path)),
    }
    try:
        child = subprocess.run(
            [sys.executable, _PROBE],
            input=json.dumps(request),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Inactive(f"the library cannot be loaded for a check: {error}") from None
    answer = child.stdout.rstrip().rpartition("\n")[2]
    if child.returncode or not answer.startswith("["):
        last_words = " ".join(child.stderr.split())[-400:]
        raise Inactive(
            f"loading the library ends Python with status {child.returncode}: {last_words}"
        )
    found: list[str | None] = json.loads(answer)
    return found


def load(file: Path, schema: str) -> Callable[..., Any]:
    torch.ops.load_library(str(file))  # type: ignore[no-untyped-call]
    parsed = torch._C.parse_schema(schema)
    scope, _, name = parsed.name.partition("::")
    overloads = getattr(getattr(torch.ops, scope), name)
    operator: Callable[..., Any] = getattr(overloads, parsed.overload_name or "default")
    return operator
