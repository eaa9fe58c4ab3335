"""The real vLLM finds the plugin. `tests/integrations/vllm` has the cases, with a stand-in."""

import pytest

from tests.support.processes import run_python


def last_line(code, **variables):
    return run_python(code, **variables)[0].splitlines()[-1]


def test_vllms_own_platform_comes_first():
    code = """
        import sys, vllm.platforms as platforms
        platforms.builtin_platform_plugins = {"cpu": lambda: "vllm.platforms.cpu.CpuPlatform"}
        print(type(platforms.current_platform).__name__, "infini" in sys.modules)
    """
    assert last_line(code, INFINI_OPS_VLLM="") == "CpuPlatform False"


@pytest.mark.parametrize("first", ["platforms", "triton_utils"])
def test_triton_is_hidden_whichever_module_is_imported_first(first):
    """With no device visible, vLLM takes Triton to be usable."""
    code = f"""
        from vllm.{first} import *
        from vllm.platforms import current_platform
        from vllm.triton_utils import HAS_TRITON
        print(type(current_platform).__name__, HAS_TRITON)
    """
    assert last_line(code, CUDA_VISIBLE_DEVICES="") == "InfiniPlatform False"
