from random import Random

import pytest

from tests.properties.parsers import PARSERS


@pytest.mark.parametrize("name", PARSERS)
def test_texts_are_read_back_and_damage_is_refused_or_harmless(name):
    seeds = range(60 if name == "hybrids" else 500)  # Each of those loads a model.
    assert {PARSERS[name](Random(seed)) for seed in seeds} == {False, True}
