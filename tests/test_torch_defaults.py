"""A program's `torch.set_default_device` moves none of the tensors that the package makes."""

import ast
from pathlib import Path

import infini


def test_each_tensor_that_is_made_names_its_device():
    from torch.utils._device import _device_constructors

    factories = {f"torch.{function.__name__}" for function in _device_constructors()}
    assert {"torch.empty", "torch.tensor", "torch.arange"} <= factories
    unplaced = [
        f"{path}:{node.lineno}"
        for path in Path(infini.__file__).parent.rglob("*.py")
        if "torch." in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in factories
        if not {"device", None} & {keyword.arg for keyword in node.keywords}
    ]
    assert not unplaced
