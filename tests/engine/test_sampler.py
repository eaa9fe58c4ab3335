"""The engine's sampler, and the checks of a user's settings."""

import math
from fractions import Fraction
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from infini.dispatch.call import Call
from infini.engine.sampler import Sampler, Sampling, checked
from tests.backends.test_sample_tokens import mixed_requests, sample
from tests.support.calls import normal


def row(tokens=(0,), prompt_length=1, **settings):
    return SimpleNamespace(sampling=checked(**settings), tokens=tokens, prompt_length=prompt_length)


def test_rows_get_the_operators_draw_at_their_position():
    logits, rows = normal(30, 500, scale=2), []
    requests = mixed_requests(logits)
    for request in requests:
        tokens = [*request["prompt"].tolist(), *request["output"].tolist()]
        request["offset"] = len(tokens)
        settings = {name: request[name] for name in Sampling._fields}
        settings["seed"] = int(request["seed"]) % 2**64
        rows.append(row(tokens, len(request["prompt"]), **settings))
    expected, sampler = sample(logits, requests, slot=8).tolist(), Sampler(500, 30)
    assert sampler.choose(logits, rows) == expected
    assert sampler.choose(logits[4:9], rows[4:9]) == expected[4:9]
    assert sampler.choose(logits[:0], []) == []


def test_growing_histories_and_other_settings_need_no_new_plan():
    logits, sampler = np.array([[3, 2, 1]], np.float32), Sampler(3, 4)
    assert sampler.choose(logits, [row(temperature=0)]) == [0]
    with mock.patch.object(Call, "__init__", side_effect=AssertionError("a new plan")):
        for length in (2, 100, 10_000):
            assert sampler.choose(logits, [row([0] * length, top_k=1, presence_penalty=2)]) == [1]


def test_histories_may_outgrow_their_buffer():
    logits, sampler = np.array([[3, 2, 1]] * 2, np.float32), Sampler(3, 2)
    sampler._token_ids = sampler._token_ids[:4]
    for tokens, expected in (([0], [1, 1]), ([0] * 9 + [1], [1, 2])):
        rows = [row(each, top_k=1, repetition_penalty=9) for each in ([0], tokens)]
        assert sampler.choose(logits, rows) == expected


def test_a_history_is_not_read_without_penalties():
    logits = np.array([[1, 2]], np.float32)
    assert Sampler(2, 1).choose(logits, [row(range(2**40), temperature=0)]) == [1]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [[0, math.nan], [math.nan] * 2, [0, math.inf], [-math.inf] * 2])
def test_logits_that_are_not_finite_are_an_error(bad, temperature):
    with pytest.raises(ValueError, match="`logits` needs"):
        Sampler(2, 2).choose(
            np.array([[1, 2], bad], np.float32), [row(temperature=temperature)] * 2
        )


def test_settings_become_pythons_numbers():
    given = checked(temperature=np.float32(0.5), top_k=np.uint8(3), top_p=Fraction(1, 4), seed=7)
    assert given == Sampling(0.5, 3, 0.25, seed=7)
    assert [*map(type, given)] == [*map(type, Sampling())]
    assert checked().seed != checked(seed=None).seed


@pytest.mark.parametrize(
    ("name", "value", "kind", "message"),
    [
        ("temperature", -0.1, ValueError, "needs to be from 0 to 1e+37, got -0.1"),
        ("temperature", math.nan, ValueError, "got nan"),
        ("temperature", np.float16("inf"), ValueError, "got inf"),
        ("temperature", "0.7", TypeError, "needs a number, got '0.7'"),
        ("temperature", None, TypeError, "needs a number, got None"),
        ("top_p", True, TypeError, "needs a number, got True"),
        ("top_p", np.ones(1), TypeError, "needs a number"),
        ("top_k", np.True_, TypeError, "needs an int, got True"),
        ("top_k", 5.0, TypeError, "needs an int, got 5.0"),
        ("top_k", -2, ValueError, "from -1 to"),
        pytest.param("min_p", 2**20_000, ValueError, "got an int of 20001 bits", id="huge"),
        ("repetition_penalty", 0, ValueError, "from 1e-06 to"),
        ("presence_penalty", 1j, TypeError, "needs a number"),
        ("seed", 2**64, ValueError, "from 0 to 18446744073709551615"),
        ("temprature", 1, TypeError, "did you mean 'temperature'?"),
    ],
)
def test_bad_settings(name, value, kind, message):
    with pytest.raises(kind, match=f"`{name}`") as raised:
        checked(**{name: value})
    assert message in str(raised.value)
