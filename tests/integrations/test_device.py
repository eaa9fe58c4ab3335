"""Registering the `infini` device."""

from pathlib import Path

from tests.support.processes import WITHOUT_TORCH, run_python


def test_the_device_in_a_process_of_its_own():
    checks = str(Path(__file__).with_name("device_checks.py"))
    code = f"""
        import contextlib, sys, pytest
        import torch._dynamo  # Ahead of infini, so that this order is tested too.
        with contextlib.redirect_stdout(sys.stderr):
            sys.exit(pytest.main(["-q", "--capture=no", "-p", "no:cacheprovider", {checks!r}]))
    """
    assert " passed" in run_python(code)[1]


def test_a_vendors_plugin_keeps_its_slot():
    code = """
        import infini, torch
        torch.utils.rename_privateuse1_backend("npu")
        infini.register_device()
    """
    assert "PrivateUse1, and the plugin of the device 'npu'" in run_python(code, status=1)[1]


def test_without_torch_the_error_gives_the_command():
    errors = run_python(WITHOUT_TORCH + "import infini; infini.register_device()", status=1)[1]
    assert 'pip install ".[torch]"' in errors
