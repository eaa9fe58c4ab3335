"""vLLM's libraries on NVIDIA, and the forms that their operators have had up to version 0.36."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from infini.backends.linked.declaration import Adapter, link_forms
from infini.backends.linked.library import Library
from infini.backends.linked.providers import Form

Declines = Callable[..., str | None]
Convert = Callable[[Callable[..., Any]], Callable[..., Any]]

# The operators of `_C` moved from one file to the other over several versions, which have both.
STABLE = Library("vllm", distribution="vllm", glob="vllm/_C_stable_libtorch.*.so")
UNSTABLE = Library("vllm", distribution="vllm", glob="vllm/_C.*.so")
_BY_SCOPE = {
    "_C": [STABLE, UNSTABLE],
    "_moe_C": [Library("vllm_moe", distribution="vllm", glob="vllm/_moe_C*.so")],
}


def link_operator(
    schema: str,
    declines: Declines | None = None,
    *,
    without: Sequence[Mapping[str, Declines | None]] = (),
    others: Sequence[tuple[str, Convert]] = (),
) -> Callable[[Adapter], Adapter]:
    """Links one of vLLM's dispatcher operators on NVIDIA, to our operator of the same name.

    The adapter passes every argument of `schema`, by position. Each item of `without` is a version
    that lacks some of them: it maps their names to what declines the calls that need them. Each of
    `others` is a schema that differs in another way, with what converts its function.
    """
    scope, _, name = schema.partition("(")[0].partition("::")
    versions: list[tuple[str, Convert | None, tuple[Declines, ...]]] = [(schema, None, ())]
    for lacking in without:
        versions.append((*_reduced(schema, lacking), tuple(filter(None, lacking.values()))))
    versions += [(text, convert, ()) for text, convert in others]
    forms = [
        Form(library, schema=text, dispatch_key="CUDA", convert=convert, limits=limits)
        for library in _BY_SCOPE[scope]
        for text, convert, limits in versions
    ]
    return link_forms(name, "nvidia", forms, declines)


def _reduced(schema: str, lacking: Mapping[str, object]) -> tuple[str, Convert]:
    """Returns the schema without those arguments, and a wrapper that drops them from a call."""
    name, _, rest = schema.partition("(")
    listed, _, returned = rest.partition(") -> ")
    kept = {
        place: argument
        for place, argument in enumerate(listed.split(", "))
        if argument.split()[1].partition("=")[0] not in lacking
    }
    convert = functools.partial(_picking, operator.itemgetter(*kept))
    return f"{name}({', '.join(kept.values())}) -> {returned}", convert


def _picking(pick: Callable[[Any], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: function(*pick(arguments))
