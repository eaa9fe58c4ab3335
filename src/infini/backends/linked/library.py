"""`infini.Library`: where a shared object is to be looked for."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from infini.backends.linked import checks

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Library:
    """A shared object, named either by `path` or by `distribution` and `glob`.

    `path` is a file, a soname for the loader to find, or a pattern with `*` and variables such as
    `$NEUWARE_HOME`. Of a list of those, the first that is found counts.

    `glob` must match exactly one file. It is relative to the folder that the Python distribution is
    installed in, or to the project's folder if the install is editable.
    """

    name: str
    _: KW_ONLY
    path: StrPath | Sequence[StrPath] | None = None
    distribution: str | None = None
    glob: str | None = None

    def __post_init__(self) -> None:
        checks.text("Library", "name", self.name)
        if self.path is not None:
            checks.absent("Library", "`path`", distribution=self.distribution, glob=self.glob)
            given = self.path if isinstance(self.path, list | tuple) and self.path else [self.path]
            paths = tuple(map(_anchored, given))
            object.__setattr__(self, "path", paths if len(paths) > 1 else paths[0])
            return
        if self.distribution is None and self.glob is None:
            raise TypeError("Library: needs either `path`, or `distribution` and `glob`")
        checks.text("Library", "distribution", self.distribution)
        glob = checks.text("Library", "glob", self.glob)
        if {"", ".", ".."} & set(glob.split("/")) or "**" in glob:
            rule = "a relative path to a file, without `.`, `..` or `**`"
            raise ValueError(f"Library: `glob` needs {rule}, got {glob!r}; `path` names any other")


def _anchored(given: object) -> str:
    """Checks a path and makes a relative one absolute, in case the current folder changes."""
    path = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(path, str):
        raise TypeError(f"Library: `path` needs a str, a Path or a list of those, got {given!r}")
    if not path.strip() or "\0" in path or "**" in path or path.endswith("/"):
        rule = "the name of a file, without `**`, such as '/opt/acme/lib/libacme.so'"
        raise ValueError(f"Library: `path` needs {rule}, got {path!r}")
    is_soname = isinstance(given, str) and "/" not in path
    if is_soname and "*" in path:
        raise ValueError(f"Library: `path` needs a folder if it has a `*`, got {path!r}")
    return path if is_soname or path[0] in "/$~" else os.path.join(os.getcwd(), path)
