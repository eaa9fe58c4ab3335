"""Lists what is public, one fact a line. `--update` adds new lines to the tests' snapshot.

It never drops one: to break a promise, delete its line by hand.
"""

import argparse
import importlib.metadata
import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import infini
from infini import cli
from infini.backends import REGISTRY
from infini.backends.linked import providers
from infini.core import platforms, signatures
from infini.core.contract import CONTRACTS
from infini.cpp import PREFIX
from infini.dispatch import surface
from infini.engine import requests
from infini.engine.results import Piece, Result
from infini.integrations.dispatcher import schemas
from infini.runtime.reports import Row

ROOT = Path(__file__).parent.parent
SNAPSHOT = ROOT / "tests/public_surface.txt"
_NO_DEFAULTS = ("", argparse.SUPPRESS)


def lines() -> set[str]:
    parts = _names, _operators, _schemas, _c_interface, _command, _variables, _packaging
    return {line for part in parts for line in part()}


def recorded() -> set[str]:
    return set(SNAPSHOT.read_text("utf-8").splitlines())


def broken(present: set[str]) -> set[str]:
    """The recorded lines that no longer hold. A function may gain defaults and keywords."""
    functions = dict(filter(None, map(_function, present)))

    def is_extended(line: str) -> bool:
        name, old = _function(line) or ("", {})
        new = functions.get(name)
        if new is None:
            return False
        added = [each for key, each in new.items() if key not in old]
        return (
            [key for key in new if key in old] == list(old)
            and all(p in (new[key], new[key].replace(default=p.empty)) for key, p in old.items())
            and all(p.kind == p.KEYWORD_ONLY and p.default is not p.empty for p in added)
        )

    return {line for line in recorded() - present if not is_extended(line)}


def _function(line: str) -> tuple[str, Mapping[str, inspect.Parameter]] | None:
    parts = re.fullmatch(r"(infini\.[\w.]+)\(([^<]*)\)", line)
    return parts and (parts[1], inspect.signature(eval(f"lambda {parts[2]}: 0")).parameters)


def _parameters(function: object) -> str:
    """Without annotations, which each Python prints in its own way."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def _names() -> Iterator[str]:
    for name in infini.lang.__all__:
        value = getattr(infini.lang, name)
        is_made_by_users = inspect.isfunction(value) or name in ("Sum", "Variable")
        yield f"infini.lang.{name}{_parameters(value) if is_made_by_users else ''}"
        members = vars(value) if inspect.isclass(value) else ()
        yield from (f"infini.lang.{name}.{each}" for each in members if not each.startswith("_"))
    for name, value in inspect.getmembers(infini):
        if not name.startswith("_"):
            yield f"infini.{name}{_parameters(value) if callable(value) else ''}"
    for function in (infini.record, infini.profile):
        members = [name for name in dir(function()) if not name.startswith("_")]
        yield from (f"infini.{function.__name__}().{name}" for name in members)
    for record, what in ((Row, "a profile's row"), (Result, "a result"), (Piece, "a piece")):
        yield from (f"field {place} of {what}: {name}" for place, name in enumerate(record._fields))
    for name, method in inspect.getmembers(infini.LLM):
        if not name.startswith("_"):
            yield f"infini.LLM.{name}{_parameters(method)}"
    yield from (f"setting of a request: {name}" for name in requests.SETTINGS)
    for name in vars(surface.Prepared):
        if not name.startswith("_") or name in ("__init__", "__call__"):
            yield f"method {name}{_parameters(getattr(surface.Prepared, name))}"


def _with_lists_only(form: signatures.Signature) -> signatures.Signature:
    """A parameter that takes an int or a list keeps the promise of one that takes a list."""
    return tuple(p._replace(type=p.type.removeprefix("int | ")) for p in form)


def _operators() -> Iterator[str]:
    for contract in filter(None, map(REGISTRY.contract, REGISTRY.known_names())):
        keywords = ", ".join(parameter.name for parameter in contract.keyword_only)
        keywords = "" if contract.keyword_only == signatures.KEYWORD_ONLY else f", *, {keywords}"
        returns = ", may return its outputs" * contract.returns_outputs
        spelled_out = [tuple(p.spelled_out() for p in form) for form in contract.signatures]
        forms = [*contract.signatures, *spelled_out]
        for form in (*forms, *map(_with_lists_only, forms)):
            call = f"{contract.name}({signatures.show(form)}{keywords})"
            yield f"ops.{call}, {contract.class_name}{returns}"
    yield f"keywords of every operator: {signatures.show(signatures.KEYWORD_ONLY)}"


def _schemas() -> Iterator[str]:
    """Saved `torch.export` programs name these overloads and their parameters."""
    for contract in CONTRACTS.values():
        yield from (f"torch.ops.infini.{each.schema()}" for each in schemas.overloads(contract))


def _c_interface() -> Iterator[str]:
    """Programs that were compiled against a release depend on these numbers and layouts."""
    for header in (PREFIX / "include/infini").glob("*_c.h"):
        text = re.sub(r"/\*.*?\*/|^#.*?$", "", header.read_text("utf-8"), flags=re.S | re.M)
        for pattern in (
            r"INFINI_\w+ = \d+",
            r"^typedef struct[^;]*?\{.*?^\} \w+",
            r"^\w[\w *]*infini_\w+\(.*?\)",
        ):
            found = re.findall(pattern, text, flags=re.S | re.M)
            yield from (f"C {' '.join(declaration.split())}" for declaration in found)


def _command(parser: argparse.ArgumentParser | None = None) -> Iterator[str]:
    parser = parser or cli.make_parser()
    for action in parser._actions:
        if isinstance(action, argparse._HelpAction):
            continue
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from _command(subparser)
            continue
        kind = type(action).__name__.strip("_").removesuffix("Action").lower()
        details = [kind, action.nargs]
        if type(action.default) in (int, float, str) and action.default not in _NO_DEFAULTS:
            details.append(f"default {action.default}")
        for name in action.option_strings or [action.metavar]:
            yield f"command {parser.prog} {name}: {', '.join(filter(None, details))}"
            yield from (f"command {parser.prog} {name} {choice}" for choice in action.choices or ())


def _variables() -> Iterator[str]:
    source = (ROOT / "src/infini/core/settings.py").read_text("utf-8")
    names = re.findall(r'\b_\w+\("([A-Z_]+)"\)', source)
    for path in (*ROOT.glob("src/infini/cpp/*/*.c"), ROOT / "src/_infini_vllm.py"):
        names += re.findall(r'(?:getenv|environ.get)\("INFINI_OPS_(\w+)"', path.read_text("utf-8"))
    return (f"variable INFINI_OPS_{name}" for name in names)


def _packaging() -> Iterator[str]:
    distribution = importlib.metadata.distribution("infini-ops")
    extras = set(distribution.metadata.get_all("Provides-Extra")) - {"dev"}
    yield from (f"extra {name}" for name in extras)
    programs = distribution.entry_points.select(group="console_scripts")
    yield from (f"program {entry.name}" for entry in programs)
    yield from (f"entry points {owner.ENTRY_POINTS}" for owner in (providers, platforms))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true")
    if parser.parse_args().update:
        SNAPSHOT.write_text("\n".join(sorted(lines() | recorded())) + "\n", "utf-8")
    else:
        print(*sorted(lines()), sep="\n")
