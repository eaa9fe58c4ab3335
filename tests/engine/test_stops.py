import random

from infini.engine.stops import StopFilter, StopStrings


def test_it_passes_all_that_cannot_be_part_of_a_stop_string():
    rng = random.Random(0)

    def word(least, most):
        return "".join(rng.choices("ab\N{SNOWMAN}", k=rng.randint(least, most)))

    stopped = 0
    for _ in range(2000):
        strings = [word(1, 6) for _ in range(rng.randint(1, 4))]
        filter, text, passed = StopFilter(StopStrings(strings)), "", ""
        for piece in (word(0, 4) for _ in range(8)):
            text, passed = text + piece, passed + filter.push(piece)
            starts = [text.index(each) for each in strings if each in text]
            assert filter.has_stopped == bool(starts)
            if starts:
                assert passed == text[: min(starts)]
                stopped += 1
                break
            open = [i for i in range(len(text) + 1) for s in strings if s.startswith(text[i:])]
            assert (passed, filter.held) == (text[: min(open)], text[min(open) :])
    assert 500 < stopped < 1900
