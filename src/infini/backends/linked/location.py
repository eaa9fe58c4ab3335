"""Finds a library's file."""

import functools
import glob
import json
import os
import re
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from infini.backends.linked import loader
from infini.backends.linked.library import Library
from infini.backends.linked.providers import Inactive

_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


class Location(NamedTuple):
    file: Path
    root: Path
    """The folder that is searched for its headers."""


@functools.cache
def locate(library: Library) -> Location:
    if library.path is None:
        return _in_distribution(str(library.distribution), str(library.glob))
    reasons = []
    for path in library.path if isinstance(library.path, tuple) else [library.path]:
        try:
            file = _by_path(str(path))
            return Location(file, file.parent.parent / "include")
        except Inactive as error:
            reasons.append(str(error))
    raise Inactive("; ".join(reasons))


def _by_path(path: str) -> Path:
    if "/" in path and os.path.isfile(path):  # A folder's name may have a `$` or a `*`.
        return Path(path).resolve()
    # Splitting at `*` first keeps a `*` in a variable's value from acting as a wildcard.
    pieces = [_VARIABLE.sub(_value, piece) for piece in path.split("*")]
    pieces[0] = os.path.expanduser(pieces[0])
    expanded = "*".join(pieces)
    if "/" not in expanded:
        if found := loader.find(expanded):
            return found.resolve()
        raise Inactive(f"the loader does not find {expanded}")
    matches = filter(os.path.isfile, glob.glob("*".join(map(glob.escape, pieces))))
    files = sorted({Path(match).resolve() for match in matches})
    if len(files) > 1:
        raise Inactive(f"several files match {expanded}: {', '.join(map(str, files))}")
    if not files:
        raise Inactive(f"no file matches {expanded}" if pieces[1:] else f"{expanded} is no file")
    return files[0]


def _value(variable: re.Match[str]) -> str:
    name = variable[1] or variable[2]
    if value := os.environ.get(name):
        return value
    raise Inactive(f"the variable {name} is not set")


def _in_distribution(name: str, pattern: str) -> Location:
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise Inactive(f"the distribution {name!r} is not installed") from None
    # Search the disk instead of the wheel's RECORD file, which vendors may leave empty.
    installed = Path(str(distribution.locate_file(""))).resolve()
    roots = list(dict.fromkeys([installed, *_editable_roots(distribution)]))
    found = [
        Location(path.resolve(), root)
        for root in roots
        for path in sorted(root.glob(pattern))
        if path.is_file()
    ]
    matches = {match.file: match for match in found if match.file.is_relative_to(match.root)}
    if not matches:
        strays = "".join(f"; a link to {match.file} leads outside" for match in found)
        raise Inactive(f"no file matches {pattern} in {' or '.join(map(str, roots))}{strays}")
    files = list(matches)
    if len(files) > 1:  # The folder also holds other distributions' files, and stale builds.
        names = {file.name for file in files}
        listed = [entry for entry in distribution.files or () if entry.name in names]
        owned = {(installed / entry).resolve() for entry in listed}
        files = [file for file in files if file in owned] or files
    if len(files) > 1:
        raise Inactive(f"several files match {pattern}: {', '.join(map(str, files))}")
    return matches[files[0]]


def _editable_roots(distribution: metadata.Distribution) -> list[Path]:
    try:
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        url = urlsplit(origin["url"])
        is_editable = origin["dir_info"]["editable"] is True and url.scheme == "file"
    except (ValueError, KeyError, TypeError, AttributeError):
        return []
    return [Path(unquote(url.path)).resolve()] if is_editable else []
