import random

import pytest
from tokenizers import decoders

from infini.engine.answer import Answer
from infini.engine.requests import make_request
from infini.engine.stops import StopFilter, StopStrings
from infini.loaders.files import ModelFiles
from infini.loaders.text import Text
from tests.support.text import SPACE, sentence, tiny_tokenizer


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


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma", "rewriting"])
def test_an_answer_ends_with_the_token_that_completes_a_stop_string(kind, tmp_path):
    """With byte fallback a newline is a byte token, which the detokenizer holds back."""
    tokenizer, rng = tiny_tokenizer("gemma" if kind == "rewriting" else kind), random.Random(0)
    if kind == "rewriting":
        steps = [decoders.ByteFallback(), decoders.Fuse(), decoders.Replace(SPACE, " ")]
        tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = Text(ModelFiles(str(tmp_path)))
    for stop in ["\n", "\n\n", "s\n", "\nyes", "\uac00", " on"] * 40:
        ids = tokenizer.encode(sentence(rng) + stop + sentence(rng), add_special_tokens=False).ids
        ids.insert(rng.randrange(len(ids)), rng.randrange(tokenizer.get_vocab_size()))
        request = make_request([tokenizer.token_to_id("<s>")], {"stop": (stop,)})
        answer, shown = Answer(0, request, text, StopStrings([stop]), frozenset(), 1000), ""
        for count, token in enumerate(ids, 1):
            piece = answer.append(token, logits=None, row=0)
            shown += piece.text
            before, found, _ = tokenizer.decode(ids[:count]).partition(stop)
            assert piece.finish_reason == ("stop" if found else None)
            if found:
                assert shown == before
                break
