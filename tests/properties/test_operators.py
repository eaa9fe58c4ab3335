"""A short, seeded run of the properties. `make fuzz` runs them for long."""

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.properties import trials
from tests.properties.drawing import arrays_in
from tests.properties.trials import OPERATORS, Tally, Trial

SETTINGS = settings(
    database=None,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


def run(name, property, style, examples, calls):
    tally = Tally()

    @seed(f"{name} {property} {style}")
    @settings(SETTINGS, max_examples=examples)
    @given(
        st.builds(
            Trial,
            *map(st.just, (name, property, style)),
            seed=st.integers(0, 10**9),
            volume=st.sampled_from((8, 60, 400, 2500, 20_000)),
        )
    )
    def holds(trial):
        trials.run(trial, tally, calls)

    with trials.in_style(name, style):
        holds()
    return tally.calls


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_valid_calls_are_right_in_the_checked_mode(name):
    assert run(name, "valid", style=0, examples=8, calls=4)["right"] >= 16


@pytest.mark.parametrize("name", OPERATORS)
def test_broken_calls_are_refused_or_right(name):
    assert run(name, "broken", style=1, examples=3, calls=12)["refused"] >= 8


@pytest.mark.parametrize("name", OPERATORS)
def test_sizes_vary(name):
    """If new sizes do not suit an operator's cases, it needs a variation in `samples`."""
    drawn = [
        arrays_in(trials.case_of(Trial(name, "valid", style, style, 2500)).arguments).values()
        for style in range(30)
    ]
    assert len({tuple(array.shape for array in arrays) for arrays in drawn}) >= 20
