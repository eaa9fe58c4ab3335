"""The engine's size of cache and of context, in the test's own process."""

import pytest

from tests.support.models import save_model
from tests.vllm.engines import assert_agrees, engine, reference, runner_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_model(path := tmp_path_factory.mktemp("llama"))
    return path


@pytest.mark.short
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_tokens_are_those_of_transformers(folder, enforce_eager):
    with engine(folder, enforce_eager=enforce_eager) as llm:
        assert_agrees(llm, reference(folder))
        assert bool(runner_of(llm)._steps._recorded) != enforce_eager
