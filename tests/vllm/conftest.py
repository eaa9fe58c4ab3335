"""These tests need vLLM, and so an environment of their own, which `make test-vllm` makes."""

import gc
import os

import pytest

# vLLM reads some of these as it is imported, and the servers that tests start inherit them.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    INFINI_OPS_VLLM="1",  # The machine may have a GPU.
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)

pytest.register_assert_rewrite("tests.vllm.engines", "tests.vllm.servers")


def pytest_configure(config):
    # OpenAI is retiring plain completions, which vLLM serves, and which need no chat template.
    config.addinivalue_line(
        "filterwarnings", "ignore:deprecated:DeprecationWarning:tests.vllm.servers"
    )


@pytest.fixture
def quick_starts(monkeypatch):
    """A tiny model then starts in a second. vLLM would import itself in a new process to inspect
    each architecture, and walk the whole heap nine times."""
    from vllm.model_executor.models import registry

    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
    monkeypatch.setattr(gc, "collect", lambda generation=2: 0)
