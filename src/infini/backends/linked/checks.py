"""Checks of the arguments of a declaration."""

from collections.abc import Sequence


def text(owner: str, name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        kind = ValueError if isinstance(value, str) else TypeError
        raise kind(f"{owner}: `{name}` needs a str that is not empty, got {value!r}")
    return value


def texts(owner: str, name: str, values: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(values, list | tuple):
        raise TypeError(f"{owner}: `{name}` needs a list of str, got {values!r}")
    return tuple(text(owner, name, value) for value in values)


def absent(owner: str, beside: str, **others: object) -> None:
    for name, value in others.items():
        if value:
            raise TypeError(f"{owner}: `{name}` does not go with {beside}")
