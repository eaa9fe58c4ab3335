"""Runs a model's layers as one recording of our own forward pass, the one that `infini.LLM` runs.

Reading a layer's weights empties the processor's caches, which makes any Python that follows
several times slower. So for one token a sequence, or for a continuous batch, the model's own
`forward` is shown a single layer that does the work of them all.
"""

import functools
import weakref
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from infini import ops
from infini.core import dtypes
from infini.integrations.acceleration import attention, blocks, caches, masks, paging, rotation
from infini.integrations.acceleration.inspection import Unusual, asks_for_more
from infini.integrations.acceleration.replacement import REFUSALS, can_fuse, stand_in
from infini.integrations.acceleration.stack import Stack
from infini.models import forward
from infini.models.batch import Activations, Batch
from infini.models.kv_cache import LayerCache
from infini.models.weights import Array
from infini.runtime import _launcher
from infini.runtime.recording import record

JoinedLayer = blocks.DecoderLayer
"""Older pickles name this class."""
_RECORDINGS = 32
"""How many recordings are kept for one cache. Continuous batching needs one for each number of
tokens and of sequences."""


class Model(rotation.Model):
    """Replaces a model that does nothing to the hidden states between its layers."""

    operators: ClassVar[tuple[str, ...]] = (
        *("linear", "rms_norm", "fused_add_rms_norm", "silu_and_mul", "add", "fill", "copy", "mul"),
        *("rotary_embedding", "reshape_and_cache_flash", "paged_attention"),
    )

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._cache_keyword = blocks.cache_keyword(module)
        self.release()

    def release(self) -> None:
        # This maps each cache to its `_Runner`, so a runner outlives neither cache nor model.
        self.kept = weakref.WeakKeyDictionary()

    @classmethod
    def objection(cls, module: Any) -> str | None:
        return blocks.Block.objection(module)

    def run(self, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self._may_join(model, arguments, keywords):
            layers = list(model.layers)[: model.config.num_hidden_layers]
            joined = functools.partial(self._run_layers, model, layers)
            model = stand_in(model, {"layers": [joined]})
        elif self.kept and not _has_past(keywords.get(self._cache_keyword)):
            # The recordings for idle caches may hold weights that the model no longer has.
            self.release()
        return type(model).forward(model, *arguments, **keywords)

    def _may_join(self, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        cache, config = keywords.get(self._cache_keyword), model.config
        inputs = (*arguments[:1], keywords.get("input_ids"), keywords.get("inputs_embeds"))
        given = next((each for each in inputs if each is not None), None)
        if not (type(given) is Tensor and given.is_cpu and given.ndim > 1):
            return False
        if not (type(cache) is paging.Step or (given.shape[1] == 1 and caches.is_dynamic(cache))):
            return False
        if asks_for_more(model, keywords):
            return False
        # Layers of different types would be given different masks.
        return len(set(getattr(config, "layer_types", None) or ())) <= 1

    def _run_layers(self, model: Any, layers: list[Any], x: Tensor, /, **keywords: Any) -> Tensor:
        try:
            return self._run_together(model, layers, x, keywords)
        except (Unusual, *REFUSALS):
            pass
        for layer in layers:
            x = layer(x, **keywords)
        return x

    def _run_together(
        self, model: Any, layers: list[Any], x: Tensor, keywords: dict[str, Any]
    ) -> Tensor:
        """Replays the recorded layers. If this raises, the cache holds what it held before."""
        is_usual = type(x) is Tensor and x.is_cpu and x.ndim == 3 and x.numel() and can_fuse(x)
        if not (is_usual and attention.is_usual(keywords)) or _launcher.current_recording():
            raise Unusual
        cache = keywords[self._cache_keyword]
        owner = cache.cache if type(cache) is paging.Step else cache
        runner: _Runner | None = self.kept.get(owner)
        if runner is None or not runner.stack.is_current(layers, x.dtype):
            self.kept.pop(owner, None)  # This frees the old weights first.
            runner = self.kept[owner] = _Runner(Stack(model, layers, x.dtype))
        if (
            runner.is_refused
            or runner.stack.is_captured()
            or x.shape[2] != runner.stack.config.hidden
        ):
            raise Unusual
        angles = rotation.angles_of(layers[0].self_attn, keywords["position_embeddings"], x)
        if angles is None or angles[0].shape != x.shape[:2] or angles[1].dtype is not x.dtype:
            raise Unusual
        try:
            if type(cache) is paging.Step:
                return runner.run_paged(x, angles, cache)
            if model.config._attn_implementation != "sdpa" or not attention.is_stock_sdpa():
                raise Unusual
            return runner.run_dense(x, angles, cache, keywords["attention_mask"])
        except _Moved:
            self.kept.pop(owner, None)
            raise Unusual from None


class MixtureModel(Model):
    """A `Model` in which some layers are mixtures of experts."""

    operators = (*Model.operators, "topk_softmax", "fused_moe")


class _Moved(Exception):
    """Raised when a weight's memory has been replaced since the step was recorded."""


class _Step(NamedTuple):
    recording: _launcher.Recording
    batch: Batch
    work: Activations
    angles: Array


class _Runner:
    """The recordings of one stack of layers over one cache."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self._dtype: Any = dtypes.from_torch(stack.dtype)
        self.is_refused = not (stack.layers and self._dtype in dtypes.FLOATS)
        """Whether there is no use in trying again while the stack stays as it is."""
        self._pages: list[Any] = []
        """Each layer's keys and values."""
        self._rooms: dict[int, caches.Room] = {}
        self._steps: dict[tuple[int, ...], _Step] = {}
        self._work: Activations | None = None

    def run_dense(self, x: Tensor, angles: rotation.Angles, cache: Any, mask: Any) -> Tensor:
        """Runs the layers on one new token for each sequence of a `DynamicCache`."""
        config, count = self.stack.config, len(x)
        form = count, config.kv_heads, config.head_size, x.dtype
        held = [caches.growing_layer(cache, number, form) for number in self.stack.numbers]
        if x.shape[1] != 1 or None in held or len(set(held)) != len(held):
            raise Unusual
        length = held[0].keys.shape[2]
        visible = _visible(mask, count, length + 1)
        for place, layer in enumerate(held):
            if (room := caches.make_room(layer, 1)) is not self._rooms.get(place):
                # The recordings hold the old rooms. Without them, each is freed as it is replaced.
                self._steps, self._pages = {}, []
                self._rooms[place] = room
        rooms = list(self._rooms.values())
        start, capacity = rooms[0].start, rooms[0].capacity
        # All the layers share one block table.
        if any((r.start, r.end, r.capacity) != (start, start + length, capacity) for r in rooms):
            raise Unusual

        if not self._steps:
            self._pages = [room.pages() for room in rooms]
        step = self._step(count, count, capacity)
        batch, first = step.batch, np.arange(count) * capacity + start
        batch.query_starts[:], batch.slots[:] = range(count + 1), first + length
        if visible is None:
            batch.lengths[:], places = length + 1, np.arange(length + 1)
        else:
            batch.lengths[:], places = visible.sum(1), np.argsort(~visible, kind="stable")
        batch.block_table[:, : length + 1] = first[:, None] + places
        out = self._replay(step, x, angles)
        for room, layer in zip(rooms, held, strict=True):
            room.advance(layer, 1)
        return out

    def run_paged(self, x: Tensor, angles: rotation.Angles, cache: paging.Step) -> Tensor:
        """Runs the layers on the tokens of one step of continuous batching."""
        numbers = self.stack.numbers
        if (tables := cache.tables_shared_by(numbers)) is None:
            raise Unusual
        sequences, pages = tables.block_table.shape
        width = 1 << (pages - 1).bit_length()
        self._pages = self._pages or list(map(cache.pages, numbers))
        step = self._step(len(tables.slots), sequences, width)
        batch = step.batch
        batch.query_starts[:], batch.slots[:] = cache.query_starts, tables.slots
        batch.lengths[:], batch.block_table[:, :pages] = tables.seq_lens, tables.block_table
        return self._replay(step, x, angles)

    def _step(self, tokens: int, sequences: int, width: int) -> _Step:
        """Returns the recording for a batch of this size, whose block table has `width` columns."""
        key = tokens, sequences, width
        step = self._steps.pop(key, None) or self._record(*key)
        if len(self._steps) >= _RECORDINGS:
            del self._steps[next(iter(self._steps))]  # Evict the least recently used recording.
        self._steps[key] = step
        return step

    def _record(self, tokens: int, sequences: int, width: int) -> _Step:
        config, layers = self.stack.config, self.stack.layers
        if self._work is None or len(self._work.x) < tokens:
            self._steps.clear()
            self._work = Activations.allocate(config, self._dtype, self._dtype, tokens)
        work, unused = self._work.first(tokens), np.zeros(0, np.int32)
        shapes = tokens, tokens, sequences + 1, sequences, (sequences, width)
        batch = Batch(unused, *(np.zeros(shape, np.int32) for shape in shapes), unused, unused)  # type: ignore[call-arg]
        angles = np.zeros((tokens, config.head_size), self._dtype.numpy)
        pools = [LayerCache("auto", {"key_cache": k, "value_cache": v}) for k, v in self._pages]
        try:
            with record() as recording:
                ops.fill(work.residual, 0.0, out=work.residual)
                forward.run_layers(config, layers, [angles] * len(layers), pools, batch, work)
        except REFUSALS:
            self.is_refused = True
            raise
        return _Step(recording, batch, work, angles)

    def _replay(self, step: _Step, x: Tensor, angles: rotation.Angles) -> Tensor:
        (positions, table), work = angles, step.work
        step.batch.positions[:] = positions.reshape(-1)
        ops.copy(table, out=step.angles[: len(table)])
        # `run_layers` takes the hidden states divided by this scale.
        scale = self.stack.config.residual_scale
        ops.mul(x, 1 / scale, out=work.x.reshape(x.shape))
        try:
            step.recording.replay()
        except RuntimeError as error:
            if "after it was recorded" not in str(error):
                raise
            raise _Moved from None
        out = x.new_empty(x.shape)
        ops.add(work.residual.reshape(x.shape), work.x.reshape(x.shape), out)
        if scale != 1:
            ops.mul(out, scale, out=out)
        return out


def _has_past(cache: Any) -> bool:
    return type(cache) is paging.Step or (caches.is_dynamic(cache) and cache.get_seq_length() > 0)


def _visible(mask: Any, batch: int, length: int) -> Array | None:
    """Returns which keys each sequence's one query sees, or `None` if it sees all."""
    if mask is None:
        return None
    if not masks.is_boolean(mask, (batch, 1, 1, length)):
        raise Unusual
    visible: Array = mask.numpy()[:, 0, 0]
    if not visible.any(1).all():
        raise Unusual
    return visible
