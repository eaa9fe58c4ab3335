"""`INFINI_OPS_OPS`, `ops.json` and `INFINI_OPS_TORCH_OPS`."""

import re

import pytest

from infini import backends
from infini.core.platforms import CPU
from infini.dispatch.registry import Registry
from infini.dispatch.selection import MAX_FILE_BYTES, Selection
from tests.support.processes import run_python

FILE = '{\n  "rms_norm": {"implementations": "all"},\n  "add": {"implementations": [8, 1]}\n}\n'


def selected(operators="", torch_operators=""):
    registry = Registry(backends.load, Selection(str(operators), torch_operators))
    registry.validate_selection()
    return {name: registry.slots(registry.contract(name), CPU) for name in registry.names()}


def test_a_list_keeps_all_slots_of_its_operators():
    assert selected(" add, abs;swiglu,") == {"abs": [8], "add": [0, 1, 8], "swiglu": [0, 8]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding, tmp_path):
    (path := tmp_path / "ops.json").write_bytes(FILE.replace("\n", "\r\n").encode(encoding))
    assert selected(path) == {"add": [1, 8], "rms_norm": [0, 8]}


def test_the_older_form_keeps_all_slots(tmp_path):
    older = '{"add": "cpu/add.h", "mul": [{"path": "cpu/mul.h", "backend": "cpu"}, "mul.cuh"]}'
    (path := tmp_path / "ops.json").write_text(older)
    assert selected(path) == {"add": [0, 1, 8], "mul": [0, 8]}


def test_torch_operators_narrow_slot_8():
    assert selected("add,mul,internal_softmax", "mul,_softmax") == {
        "add": [0, 1],
        "internal_softmax": [8],
        "mul": [0, 8],
    }
    with pytest.raises(ValueError, match="INFINI_OPS_TORCH_OPS: there is no operator 'abz'"):
        selected("", "abz")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"rmsnorm": {"implementations": "all"}}', "'rmsnorm'; did you mean 'rms_norm'?"),
        ('{"add": {"implementation": [0]}}', "'implementation'; did you mean 'implementations'?"),
        ('{"add": {}}', "'add' lacks the key 'implementations'"),
        ('{"add": [0]}', "'add' needs an object"),
        ('{"add": {"implementations": [5]}}', "'add' has no slot 5"),
        *[
            (f'{{"add": {{"implementations": {slots}}}}}', "'implementations' of 'add' needs")
            for slots in ("[]", "[0, 0]", "[32]", "[true]", "[0.0]", '"ALL"', "0", "[[0]]")
        ],
        ('{"moe_wna16_marlin_gemm": {"implementations": "all"}}', "has no implementation"),
        ('{"add": {"implementations": [0]}, "add": {}}', "the key 'add' is repeated"),
        ('{"add ": {"implementations": "all"}}', "'add ' is empty or has whitespace"),
        ('{"add": {"implementations": "all"},}', "is not valid JSON"),
        ('["add"]', "needs one object"),
        pytest.param("[" * 100_000, "is not valid JSON", id="deep"),
        pytest.param(" " * MAX_FILE_BYTES + "{}", "is larger than the limit", id="large"),
        (None, "cannot be read: No such file"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(text, message, tmp_path):
    path = tmp_path / "ops.json"
    if text:
        path.write_text(text)
    with pytest.raises(ValueError, match=f"^INFINI_OPS_OPS: {path}: .*{re.escape(message)}"):
        selected(path)


def test_the_selection_is_read_at_import(tmp_path):
    (path := tmp_path / "ops.json").write_text(FILE)
    code = """
        import os, numpy
        from infini import ops
        del os.environ["INFINI_OPS_OPS"]
        print(*[name for name in dir(ops) if name[0] != "_"], hasattr(ops, "mul"))
        ops.add(numpy.ones(1), numpy.ones(1))
    """
    output, errors = run_python(code, INFINI_OPS_OPS=path, INFINI_OPS_TRACE_CALLS=1)
    assert output == "Add RmsNorm add rms_norm False"
    assert '"implementation": 1' in errors
    _, errors = run_python("import infini.ops", status=1, INFINI_OPS_OPS="silo")
    assert "there is no operator 'silo'; did you mean 'silu'?" in errors
