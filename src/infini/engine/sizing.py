"""Makes an engine whose pools of pages and states suit the memory."""

import sys
from typing import TYPE_CHECKING

from infini.core import memory
from infini.engine.drafts.lookup import Lookup
from infini.engine.drafts.model import DraftModel
from infini.engine.loop import Engine
from infini.engine.runner import MAX_SEQUENCES, Runner
from infini.engine.scheduler import pages_for
from infini.models import kv_cache
from infini.models.config import Config
from infini.models.weights import Weights

if TYPE_CHECKING:
    from infini.engine.drafts.loading import Draft
    from infini.loaders.text import Text

_MOST_TOKENS = 1 << 20
_KEPT_BYTES = 512 * memory.MIB


def default_pages(config: Config, weights: Weights, kind: str) -> int:
    size = kv_cache.page_bytes(config, weights, kind)
    return _fitting(size, _MOST_TOKENS // kv_cache.PAGE, share=4)


def default_states(config: Config, pages: int) -> tuple[int, int]:
    """Returns how many recurrent states there are, and how many snapshots are kept among them."""
    if not (size := kv_cache.state_bytes(config)):
        return 0, 0
    kept = min(max(_KEPT_BYTES // size, 1), MAX_SEQUENCES)
    return _fitting(size, min(pages, MAX_SEQUENCES) + kept, share=8), kept


def make_engine(
    config: Config,
    weights: Weights,
    text: "Text",
    kind: str,
    tokens: int | None = None,
    draft: "Draft" = None,
) -> Engine:
    """A KV cache whose size is given may fill up with the pages of finished sequences.

    A draft's cache comes on top, since a smaller pool could end a sequence earlier.
    """
    page_bytes = kv_cache.page_bytes(config, weights, kind)
    if isinstance(draft, tuple):
        page_bytes += kv_cache.page_bytes(*draft, "auto")
    if tokens is not None:
        pages = kept = pages_for(tokens)
    else:
        pages, kept = default_pages(config, weights, kind), _KEPT_BYTES // page_bytes
    states, kept_states = default_states(config, pages)
    size = pages * page_bytes + states * kv_cache.state_bytes(config)
    memory.require(min(size, sys.maxsize), "for the KV cache")
    drafter: DraftModel | Lookup | None = Lookup() if draft == "lookup" else None
    if isinstance(draft, tuple):
        share = _read_bytes(*draft) / _read_bytes(config, weights)
        drafter = DraftModel(Runner(*draft, pages), config.vocabulary, share)
    runner = Runner(config, weights, pages, kind, states=states)
    return Engine(runner, text, kept, kept_states, drafter)


def _fitting(size: int, most: int, share: int) -> int:
    """Returns how many blocks of this size fit into `1 / share` of the memory. `ulimit` counts even
    those that are never written, so under it the share is of what the weights have left."""
    count = min(memory.total() // share // size, most)
    while count and memory.limit() and not memory.has_room(share * count * size):
        count = count * 7 // 8
    return max(1, count)


def _read_bytes(config: Config, weights: Weights) -> float:
    """Returns roughly how much of the weights one token reads."""
    share = config.routing.chosen / config.routing.experts if config.routing.experts else 1
    return weights.head.nbytes + share * sum(each.nbytes for each in weights.layer_matrices())
