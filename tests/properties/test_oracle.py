"""The oracle excuses what rounding explains, and nothing else."""

import numpy as np
import pytest

from infini import conformance, jit, ops, quantize
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from infini.samples.generators import InputGenerator
from infini.samples.registry import Case
from tests.properties import trials
from tests.properties.oracle import Oracle
from tests.support.operators import compiled_for

ATTENTION = "paged_attention_infinilm"


def oracle_for(name, arguments):
    draw = InputGenerator(dtypes.float32, name)
    case = Case("", conformance.with_outputs(CONTRACTS[name], arguments, draw))
    return Oracle(CONTRACTS[name], case)


def nearly_equal_keys():
    """The first sequence has ordinary keys. Those of the second are 30,000 in all channels but
    one, so its scores are near -300,000, where float32 has steps of 0.03, and differ by 0.1."""
    draw, size = InputGenerator(dtypes.float32, "keys"), 136
    keys = draw.normal(2, 1, 8, size)
    keys[1, 0][~np.eye(8, size, dtype=bool)] = 3e4
    return {
        "q": np.full((2, 1, size), -0.87, np.float32),
        "k_cache": keys,
        "v_cache": draw.normal(2, 1, 8, size),
        "block_tables": np.int32([[0], [1]]),
        "seq_lens": np.int32([8, 8]),
        "scale": size**-0.5,
    }


@pytest.mark.parametrize("target", jit.targets.host_targets(), ids=lambda target: target.name)
def test_large_scores_of_nearly_equal_keys_are_ill_conditioned(target):
    arguments = nearly_equal_keys()
    with compiled_for(target):
        out = ops.paged_attention_infinilm(**arguments)
    assert oracle_for(ATTENTION, arguments).judge({"out": out}) == "ill-conditioned"


def test_a_drawn_call_with_such_keys_is_ill_conditioned():
    trial, tally = trials.Trial(ATTENTION, "valid", 37476, 319677686, 400), trials.Tally()
    with trials.in_style(trial.operator, trial.style):
        trials.run(trial, tally)
    assert tally.calls == {"ill-conditioned": trials.CALLS_IN_A_TRIAL}


FAULTS = {
    "an error of 2% in the ordinary sequence": lambda out, _: out * np.float32([[[1.02]], [[1]]]),
    "a sum that is not normalised": lambda out, _: out * np.float32([[[1]], [[1.5]]]),
    "NaN": lambda out, _: out * np.float32([[[1]], [[np.nan]]]),
    "a key left out": lambda _, given: ops.paged_attention_infinilm(
        **given | {"seq_lens": np.int32([8, 7])}
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_in_an_ill_conditioned_call_are_still_seen(fault):
    arguments = nearly_equal_keys()
    out = FAULTS[fault](ops.paged_attention_infinilm(**arguments), arguments)
    with pytest.raises(AssertionError, match="`out` is wrong"):
        oracle_for(ATTENTION, arguments).judge({"out": out})


def test_equal_keys_have_to_weigh_the_same():
    arguments = nearly_equal_keys()
    arguments["k_cache"][1] = 3e4
    oracle, out = oracle_for(ATTENTION, arguments), ops.paged_attention_infinilm(**arguments)
    assert oracle.judge({"out": out}) == "right"
    out[1] += 0.001 * (arguments["v_cache"][1, :, 0] - arguments["v_cache"][1, :, 1])
    with pytest.raises(AssertionError, match="`out` is wrong"):
        oracle.judge({"out": out})


def test_a_tie_has_to_go_to_the_lower_expert():
    arguments = {"input": np.float32([[0, 3, 3], [3, 1, 3]]), "topk": 1, "norm": True}
    oracle = oracle_for("topksoftmax_infinilm", arguments)
    assert oracle.judge({"indices": np.int32([[1], [0]])}) == "right"
    with pytest.raises(AssertionError, match="`indices` is wrong in 2 of 2"):
        oracle.judge({"indices": np.int32([[2], [2]])})


def test_float64_is_excused_a_float32_rounding_only_where_the_operator_sums_in_float32():
    input, bias = np.tile([1000.0, -1000.0], (1, 16)), np.zeros(1)
    weight, out = np.ones((1, 32), np.float32), np.full((1, 1), 1e-4)
    packed = {"input": input, "weight": quantize(weight, "q8_0"), "bias": bias}
    assert oracle_for("quantized_linear", packed).judge({"out": out}) == "ill-conditioned"
    with pytest.raises(AssertionError, match="`out` is wrong"):
        oracle_for("linear", packed | {"weight": weight.astype(np.float64)}).judge({"out": out})
