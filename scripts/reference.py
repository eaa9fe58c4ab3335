"""The operator reference, docs/operators.md."""

from collections import defaultdict
from collections.abc import Iterator

from infini import samples
from infini.backends import REGISTRY, aten
from infini.backends.linked import providers
from infini.core import dtypes, platforms, signatures
from infini.core.contract import CONTRACTS, EXACT, Contract

_HEADER = """\
# Operators

<!-- Made from the contracts by `make generate`. -->

[Usage](usage.md) has the conventions that all operators share. In a signature, a bare name is a
tensor, `?` admits `None`, `[int]` is a list or tuple, and `[T]` is one of tensors.

"Slots" lists what each platform has once torch is installed; slots from 16 also need their
[library](linking.md). "Tolerance" is what the tests and `infini check` hold every slot to, as
`rtol/atol` against float64. For a result of several values that are all below 1, `atol` shrinks in
proportion to the largest. The bounds have not been tried on an accelerator, and for
[very long sums](reliability.md#long-sums) they hold on CPU slot 0 only.
"""


def text() -> str:
    declared = sorted(CONTRACTS.items())
    both = [contract for name, contract in declared if name in aten.derived_names()]
    current = [c for _, c in declared if not c.replacement and c not in both]
    deprecated = [contract for _, contract in declared if contract.replacement]
    derived = filter(None, map(REGISTRY.contract, sorted(REGISTRY.known_names() - set(CONTRACTS))))
    lines = [
        _HEADER,
        *_section("Hand-written operators", current),
        *_section("ATen's operators with kernels of ours", both),
        *_section("Deprecated operators", deprecated),
        "## ATen-backed operators\n",
        "These have slot 8 on every platform. [ATen-backed operators](aten-operators.md) has their",
        "rules.\n\n```text",
        *(form for contract in derived for form in _forms(contract)),
        "```\n",
    ]
    return "\n".join(lines)


def _section(title: str, contracts: list[Contract]) -> Iterator[str]:
    yield f"## {title}\n"
    yield ", ".join(f"[`{contract.name}`](#{contract.name})" for contract in contracts) + "\n"
    for contract in contracts:
        yield "\n".join([f"### {contract.name}\n\n```text", *_forms(contract), "```\n"])
        yield contract.doc + "\n"
        if contract.replacement:
            yield f"- Use instead: [`{contract.replacement}`](#{contract.replacement})"
        yield f"- Slots: {_slots(contract)}"
        yield from _linked(contract)
        yield f"- Tolerance: {_tolerance(contract)}\n" if samples.has_cases(contract) else ""


def _forms(contract: Contract) -> list[str]:
    return [f"{contract.name}({signatures.show(form)})" for form in contract.signatures]


def _slots(contract: Contract) -> str:
    groups = defaultdict(list)
    for platform in platforms.PLATFORMS.values():
        declared = REGISTRY.declared_slots(contract, platform)
        groups[", ".join(map(str, declared))].append(platform.name)
    commonest = max(groups, key=lambda slots: len(groups[slots]))
    others = [f"{slots} on {', '.join(groups[slots])}" for slots in groups if slots != commonest]
    return "; ".join([*others, f"{commonest or 'none'} {'elsewhere' if others else 'everywhere'}"])


def _linked(contract: Contract) -> Iterator[str]:
    for provider in sorted(providers.declared(), key=lambda provider: provider.platform):
        if provider.operator == contract.name and provider.is_shipped:
            library = provider.library.distribution or provider.library.path
            source = f"`{provider.function_name}` of `{library}`"
            yield f"- Slot {provider.slot} on {provider.platform}: {source}"


def _tolerance(contract: Contract) -> str:
    if contract.tolerance == EXACT:
        return "exact"
    tested = [dtype for dtype in dtypes.FLOATS if dtype in contract.tested_dtypes]
    return ", ".join("{} {:g}/{:g}".format(d, *contract.tolerance.of(d)) for d in tested)
