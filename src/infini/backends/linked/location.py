"""Finds a library's file in its distribution."""

import json
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from infini.backends.linked.providers import Inactive, Library


class Location(NamedTuple):
    file: Path
    root: Path
    """The folder that the glob matched in."""


def locate(library: Library) -> Location:
    try:
        distribution = metadata.distribution(library.distribution)
    except metadata.PackageNotFoundError:
        raise Inactive(f"the distribution {library.distribution!r} is not installed") from None
    # The search is on disk, because vendors' wheels can have an empty RECORD.
    installed = Path(str(distribution.locate_file(""))).resolve()
    roots = list(dict.fromkeys([installed, *_editable_roots(distribution)]))
    found = [
        Location(path.resolve(), root)
        for root in roots
        for path in sorted(root.glob(library.glob))
        if path.is_file()
    ]
    matches = {match.file: match for match in found if match.file.is_relative_to(match.root)}
    if not matches:
        strays = "".join(f"; a link to {match.file} leads outside" for match in found)
        raise Inactive(f"no file matches {library.glob} in {' or '.join(map(str, roots))}{strays}")
    files = list(matches)
    if len(files) > 1:  # The folder also holds other distributions' files, and stale builds.
        names = {file.name for file in files}
        listed = [entry for entry in distribution.files or () if entry.name in names]
        owned = {(installed / entry).resolve() for entry in listed}
        files = [file for file in files if file in owned] or files
    if len(files) > 1:
        raise Inactive(f"several files match {library.glob}: {', '.join(map(str, files))}")
    return matches[files[0]]


def _editable_roots(distribution: metadata.Distribution) -> list[Path]:
    try:
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        url = urlsplit(origin["url"])
        is_editable = origin["dir_info"]["editable"] is True and url.scheme == "file"
    except (ValueError, KeyError, TypeError, AttributeError):
        return []
    return [Path(unquote(url.path)).resolve()] if is_editable else []
