"""Imports point down the list of layers only."""

import ast
from pathlib import Path

import infini

LAYERS = [
    "__main__",
    "cli",
    "bench",
    "engine",
    "loaders",
    "models",
    "__init__",
    "integrations",
    "conformance",
    "quantization",
    "samples",
    "ops",
    "backends",
    "dispatch",
    "contracts",
    "formats",
    "jit",
    "runtime",
    "core",
]
ROOT = Path(infini.__file__).parent


def imports():
    """Pairs of dotted paths, as lists: the importing module, and what it imports."""
    for path in ROOT.rglob("*.py"):
        module = ["infini", *path.relative_to(ROOT).with_suffix("").parts]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                yield from ((module, prefix + alias.name.split(".")) for alias in node.names)


def depth(module):
    return LAYERS.index(module[1] if module[1:2] and module[1] in LAYERS else "__init__")


def test_every_package_is_a_layer():
    modules = [path for path in ROOT.glob("[!_]*") if path.suffix in ("", ".py")]
    assert {path.stem for path in modules} < set(LAYERS)


def test_imports_point_down():
    assert not [(a, b) for a, b in imports() if b[0] == "infini" and depth(b) < depth(a)]


def test_no_back_end_imports_another():
    pairs = [(a, b) for a, b in imports() if a[:2] == b[:2] == ["infini", "backends"]]
    assert pairs
    assert not [(a, b) for a, b in pairs if b[2] not in (a[2], "REGISTRY")]


def test_the_cpu_path_and_the_decoder_import_no_torch():
    users = {tuple(a[1:3]) for a, b in imports() if b[0] == "torch"}
    assert not [user for user in users if user[0] in ("loaders", "models", "contracts", "jit")]
    assert ("backends", "cpu") not in users
    assert ("backends", "aten") in users
