"""The steps of a tokenizer's normalizer, pre-tokenizer or decoder, as tokenizer.json has them."""

import json
from typing import Any

Step = dict[str, Any]


def steps(part: Any) -> list[Step]:
    return [] if part is None else _flatten(json.loads(part.__getstate__()))


def _flatten(step: Step) -> list[Step]:
    if step["type"] != "Sequence":
        return [step]
    (sequence,) = (value for key, value in step.items() if key != "type")
    return [inner for each in sequence for inner in _flatten(each)]
