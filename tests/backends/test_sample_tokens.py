"""The sampler with each row's own settings, against its steps written out in float64."""

import collections
import math

import numpy as np
import pytest

import infini
from infini import ops
from tests.backends.test_sampling import assert_distributed_as, probabilities, repeated
from tests.support.calls import BFLOAT16, assert_refused, normal, on_threads
from tests.support.operators import each_cpu_slot

NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
NEUTRAL |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


def expected_probabilities(logits, prompt=(), output=(), **settings):
    temperature, k, p, min_p, repetition, presence, frequency = (NEUTRAL | settings).values()
    logits = np.array(logits, np.float64)
    for token in {*prompt, *output}:
        logits[token] *= 1 / repetition if logits[token] > 0 else repetition
    for token, count in collections.Counter(output).items():
        logits[token] -= count * frequency + presence
    if temperature == 0 or p == 0:
        return probabilities(logits, 1, 1)
    logits /= temperature
    logits[np.exp(logits - logits.max()) < min_p] = -np.inf
    return probabilities(logits, k, p)


def arguments_of(requests):
    """Each request is a dict of settings, with its `prompt` and `output`."""
    defaults = NEUTRAL | {"seed": 1, "offset": 0}
    given = {
        name: np.array([request.get(name, default) for request in requests], type(default))
        for name, default in defaults.items()
    }
    histories = [[*request.get("prompt", ()), *request.get("output", ())] for request in requests]
    return given | {
        "token_ids": np.array([token for history in histories for token in history], np.int32),
        "cu_seqlens": np.cumsum([0, *map(len, histories)]),
        "prompt_lens": np.array([len(request.get("prompt", ())) for request in requests]),
    }


def sample(logits, requests, slot=0, **options):
    return ops.sample_tokens(logits, **arguments_of(requests), **options, implementation_index=slot)


def draws(row, count, slot=0, **request):
    return sample(repeated(row, count), [{**request, "offset": n} for n in range(count)], slot)


def mixed_requests(logits):
    random, requests = np.random.default_rng(0), []
    choices = {
        "temperature": [0, 0.3, 1, 1, 2.5],
        "top_k": [0, -1, 2, 7, 50, 3000],
        "top_p": [1, 1, 0.9, 0.5],
        "min_p": [0, 0, 0.01, 0.3],
        "repetition_penalty": [1, 1, 1.7, 0.8],
        "presence_penalty": [0, 0, 1.5, -0.5],
        "frequency_penalty": [0, 0, 0.3, -0.1],
    }
    for row in logits:
        likely = np.argsort(-row.astype(np.float64))[:30]
        request = {name: random.choice(values) for name, values in choices.items()}
        request |= {
            name: random.choice(likely, random.integers(40)) for name in ("prompt", "output")
        }
        requests.append(
            request | {"seed": random.integers(-(2**63), 2**63 - 1), "offset": len(requests)}
        )
    return requests


ROW = normal(300, scale=1.5)
LIKELY = np.argsort(-ROW).tolist()
HISTORY = {"prompt": LIKELY[0:6:2] * 2 + LIKELY[-3:], "output": LIKELY[2:8] + LIKELY[3:5] * 2}


@each_cpu_slot
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5, "top_k": 2},
        {"temperature": 2.0, "top_p": 0.3},
        {"temperature": 0.7, "min_p": 0.05},
        {"min_p": 0.1, "top_p": 0.7},
        {"repetition_penalty": 1.6, "top_k": 12, **HISTORY},
        {"presence_penalty": 1.0, "frequency_penalty": -0.4, "top_k": 12, **HISTORY},
        dict(zip(NEUTRAL, (0.6, 25, 0.9, 0.02, 1.2, -0.5, 0.3), strict=True)) | HISTORY,
    ],
)
def test_draws_follow_the_steps_in_order(settings, slot):
    tokens = draws(ROW, 6000, slot, **settings)
    assert_distributed_as(tokens, expected_probabilities(ROW, **settings))


@each_cpu_slot
def test_seeds_and_offsets_draw_independently(slot):
    def tokens(seeds, offsets):
        streams = {"seed": np.full(4000, seeds), "offset": np.full(4000, offsets)}
        return ops.sample_tokens(repeated([0] * 4, 4000), **streams, implementation_index=slot)

    counting = np.arange(4000)
    for left, right in (
        (tokens(counting, 0), tokens(counting, 1)),
        (tokens(counting, 1), tokens(counting + 1, 0)),
        (tokens(1, counting), tokens(2, counting)),
    ):
        assert_distributed_as(4 * left + right, np.full(16, 1 / 16))


@each_cpu_slot
def test_without_a_seed_each_row_and_call_draws_afresh(slot):
    logits = repeated(np.zeros(250), 8)
    first, second = (ops.sample_tokens(logits, implementation_index=slot) for _ in range(2))
    assert len(set(first.tolist())) > 1
    assert first.tolist() != second.tolist()


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=["float32", "bfloat16"])
def test_a_draw_depends_on_its_own_request_alone(dtype):
    logits = normal(40, 5003, dtype=dtype, scale=2)
    requests, before = mixed_requests(logits), logits.copy()
    alone = [sample(row[None], [each]).item() for row, each in zip(logits, requests, strict=True)]
    assert alone == sample(logits.astype(np.float64), requests, slot=8).tolist()
    for count in (1, 3):
        order = np.random.default_rng(count).permutation(40)
        with on_threads(count):
            tokens = sample(logits[order], [requests[n] for n in order])
        assert tokens.tolist() == [alone[n] for n in order]
    assert (logits == before).all()


@pytest.mark.parametrize("size", [127, 128, 129, 191, 1000, 1024])
def test_the_largest_are_found_wherever_they_lie(size):
    """Only some blocks are read twice, so the largest are put in one, or at their edges."""
    edges, masked = [0, 63, 64, size - 2, size - 1], np.where(np.arange(size) % 2, np.nan, -np.inf)
    for others in (normal(size) - 9, masked, np.full(size, -1e-3)):
        for places in (edges, range(size - 5, size), range(0, size, size // 5 + 1)):
            row = others.copy()
            row[places] = 0
            for k in (1, 2, 5):
                assert set(draws(row, 80, top_k=k).tolist()) == set(places[:k])


@each_cpu_slot
@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ([1, 5, 5, 5], {"temperature": 0}, {1}),
        ([1, 5, 5, 5], {"temperature": 1e-300}, {1}),
        ([1, 5, 5, 4], {"temperature": 1e-36}, {1, 2}),
        ([1, 5, -math.inf, 3e30], {"temperature": 1e37, "top_p": 0.5}, {1, 3}),
        ([1, 5, 5, 5], {"top_p": 0}, {1}),
        ([2, 2, 2, 2], {"top_p": 0.5}, {0, 1}),
        ([4.9, 5, 1, 5], {"min_p": 1}, {1, 3}),
        (
            [-math.inf, 0, math.nan, 0],
            {"top_k": 3, "presence_penalty": -2, "output": [0, 2]},
            {1, 3},
        ),
        ([0, math.inf, 0, math.inf], {"repetition_penalty": 9, "prompt": [1]}, {1}),
        ([math.nan, -math.inf], {"min_p": 0.5}, {0}),
        # The repetition penalty counts the prompt, once, and the others do not count it.
        ([3, 2.5], {"temperature": 0, "repetition_penalty": 1.3, "prompt": [0]}, {1}),
        ([-2, -2.5], {"temperature": 0, "repetition_penalty": 1.3, "prompt": [0]}, {1}),
        ([3, 2], {"temperature": 0, "repetition_penalty": 1.3, "output": [0] * 9}, {0}),
        ([3, 2], {"top_k": 1, "presence_penalty": 2, "frequency_penalty": 2, "prompt": [0]}, {0}),
        ([3, 2], {"top_k": 1, "presence_penalty": 0.6, "output": [0, 0]}, {0}),
        ([3, 2], {"top_k": 1, "frequency_penalty": 0.6, "output": [0, 0]}, {1}),
    ],
)
def test_ties_limits_and_special_values(row, settings, expected, slot):
    assert set(draws(row, 4 * len(expected), slot, **settings).tolist()) == expected


def test_a_recording_follows_its_settings_and_histories():
    logits, out = np.array([[3, 2, 1]], np.float32), np.zeros(1, np.int32)
    given = arguments_of([{"temperature": 0, "presence_penalty": 2}])
    given["token_ids"] = np.array([0, 1, -7, 99], np.int32)
    with infini.record() as recording:
        ops.sample_tokens(logits, **given, out=out)
    for length, presence, expected in ((0, 2, 0), (1, 2, 1), (2, 1.5, 0), (2, -2, 0), (1, 1.5, 1)):
        given["cu_seqlens"][1], given["presence_penalty"][0] = length, presence
        recording.replay()
        assert out.item() == expected


@each_cpu_slot
@pytest.mark.parametrize(
    ("argument", "value", "kind", "rule"),
    [
        ("logits", [[0, 1, 2], [0, math.nan, 2]], ValueError, "to hold no NaN"),
        ("logits", [[0, 1, 2], [-math.inf] * 3], ValueError, "a token to draw in each row"),
        ("temperature", [1, -1e-310], ValueError, "values from 0 to 1e+37, got -1e-310 in row 1"),
        ("temperature", [math.inf, 1], ValueError, "values from 0 to 1e+37, got inf in row 0"),
        ("temperature", [1.0], ValueError, "shape (2,) to match `logits`"),
        ("temperature", [1, 1], TypeError, "the dtype float16 or"),
        ("top_k", [0, -2], ValueError, "values from -1 to 2147483647, got -2"),
        ("top_k", [0.0, 1.0], TypeError, "the dtype int32 or"),
        ("top_p", [1, 1.5], ValueError, "values from 0 to 1, got 1.5"),
        ("min_p", [0, math.nan], ValueError, "values from 0 to 1, got nan"),
        ("repetition_penalty", [1.0, 0], ValueError, "values from 1e-06 to"),
        ("presence_penalty", [2.5, 0], ValueError, "values from -2 to 2"),
        ("frequency_penalty", [0, -2.5], ValueError, "values from -2 to 2"),
        ("offset", [0, -1], ValueError, "values from 0 to"),
        ("token_ids", [0, 1, 3], IndexError, "a value from 0 to 2 at 2, got 3"),
        ("token_ids", [-1, 1, 2], IndexError, "a value from 0 to 2 at 0, got -1"),
        ("token_ids", [0, 2**32, 2], IndexError, "a value from 0 to 2 at 1, got 4294967296"),
        ("token_ids", None, ValueError, "a tensor, as `repetition_penalty` is given"),
        ("cu_seqlens", None, ValueError, "a tensor, as `repetition_penalty` is given"),
        ("cu_seqlens", [-1, 2, 3], IndexError, "a value from 0 to 3 at 0, got -1"),
        ("cu_seqlens", [0, 2, 1], IndexError, "a value from 2 to 3 at 2, got 1"),
        ("cu_seqlens", [0, 2, 4], IndexError, "a value from 2 to 3 at 2, got 4"),
        ("cu_seqlens", [0, 2], ValueError, "shape (3,)"),
        ("prompt_lens", [1, 2], IndexError, "a value from 0 to 1 at 1, got 2"),
        ("prompt_lens", [-1, 0], IndexError, "a value from 0 to 2 at 0, got -1"),
    ],
)
def test_bad_input(argument, value, kind, rule, slot):
    valid = arguments_of([{"prompt": [0], "output": [1]}, {"output": [2]}])
    valid |= {"logits": np.zeros((2, 3)), "check_nan": True, "out": np.full(2, 7, np.int32)}
    bad = valid | {argument: value and np.array(value), "implementation_index": slot}
    assert_refused(kind, f"`{argument}` needs {rule}", ops.sample_tokens, **bad)


@each_cpu_slot
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_the_end_of_a_range_is_accepted_as_its_dtype_rounds_it(dtype, slot):
    def draw(penalty):
        history = {"token_ids": np.array([0]), "cu_seqlens": np.array([0, 1])}
        options = {"repetition_penalty": penalty, **history, "implementation_index": slot}
        return ops.sample_tokens(np.array([[1, 90]], "f"), **options).tolist()

    assert draw(np.array([1e-6], dtype)) == [0]
    for beyond in (np.array([9.9e-7], dtype), np.array([np.inf], np.float16)):
        with pytest.raises(ValueError, match="`repetition_penalty` needs values from 1e-06"):
            draw(beyond)
