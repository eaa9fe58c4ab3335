"""Imports point down the list of layers only, and never in a circle."""

import ast
import collections
import functools
import graphlib
from pathlib import Path

import infini
from tests.support.processes import run_python

LAYERS = [
    "__main__",
    "cli",
    "bench",
    "__init__",
    "engine",
    "integrations",
    "loaders",
    "models",
    "cpp",
    "custom",
    "checking",
    "conformance",
    "quantization",
    "samples",
    "ops",
    "backends",
    "dispatch",
    "contracts",
    "formats",
    "lang",
    "jit",
    "runtime",
    "core",
]
CPU_LAYERS = ["__init__", "kernels", "gemm", "drivers", "microkernels"]
ROOT = Path(infini.__file__).parent


@functools.cache
def imports():
    """Pairs of dotted paths, as lists: the importing module, and what it imports."""
    pairs = []
    for path in ROOT.rglob("*.py"):
        module = ["infini", *path.relative_to(ROOT).with_suffix("").parts]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                pairs += [(module, prefix + alias.name.split(".")) for alias in node.names]
    return pairs


def depth(module):
    return LAYERS.index(module[1] if module[1:2] and module[1] in LAYERS else "__init__")


def file_of(dotted):
    """The file of a module, or of the module that holds a name."""
    path = ROOT.joinpath(*dotted[1:])
    for file in (path / "__init__.py", path.with_suffix(".py"), path.with_suffix(".pyi")):
        if file.exists():
            return str(file.relative_to(ROOT))
    return file_of(dotted[:-1])


def test_every_package_is_a_layer():
    modules = [path for path in ROOT.glob("[!_]*") if path.suffix in ("", ".py")]
    assert {path.stem for path in modules} < set(LAYERS)


def test_imports_point_down():
    assert not [(a, b) for a, b in imports() if b[0] == "infini" and depth(b) < depth(a)]


def test_imports_point_down_within_the_cpu_back_end():
    cpu = ["infini", "backends", "cpu"]
    pairs = [(a, b) for a, b in imports() if a[:3] == b[:3] == cpu]
    assert {a[3] for a, _ in pairs} == set(CPU_LAYERS)
    depths = {name: number for number, name in enumerate(CPU_LAYERS)}
    assert not [(a, b) for a, b in pairs if depths.get(b[3], 0) < depths[a[3]]]


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and those for type checkers, count too."""
    graph = collections.defaultdict(set)
    for a, b in imports():
        if b[0] == "infini":
            graph[file_of(a)].add(file_of(b))
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Raises, naming a circle.
    assert order.index("core/dtypes.py") < order.index("ops.py")


def test_the_operators_load_no_sample_calls():
    program = """
        import sys, numpy, infini.ops
        infini.ops.relu(numpy.ones(3))
        print([name for name in sys.modules if name.startswith("infini.samples")])
    """
    assert run_python(program)[0] == "[]"


def test_no_back_end_imports_another():
    pairs = [(a, b) for a, b in imports() if a[:2] == b[:2] == ["infini", "backends"]]
    assert pairs
    assert not [(a, b) for a, b in pairs if b[2] not in (a[2], "REGISTRY")]


def test_the_cpu_path_and_the_decoder_import_no_torch():
    users = {tuple(a[1:3]) for a, b in imports() if b[0] == "torch"}
    assert not [
        user for user in users if user[0] in ("engine", "loaders", "models", "contracts", "jit")
    ]
    assert ("backends", "cpu") not in users
    assert ("backends", "aten") in users
