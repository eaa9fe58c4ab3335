"""Writing keys and values into a cache."""

from collections.abc import Iterator

from infini.contracts import checks, shapes
from infini.core import dtypes
from infini.core.contract import Rule, contract
from infini.core.samples import Case, Draw, Workload
from infini.core.tensor import Tensor


def check_new_tokens(key: Tensor, value: Tensor, slot_mapping: Tensor) -> None:
    checks.floats(key)
    checks.same_dtype(key, value)
    checks.rank(key, 3)
    checks.shape(value, (*key.shape[:2], None), like=key)
    checks.rank(slot_mapping, 1)
    rule = f"no more entries than `{key.name}` has tokens, {key.shape[0]}"
    checks.require(slot_mapping.size <= key.shape[0], "slot_mapping", rule, slot_mapping.size)


@contract(
    "key, value, slot_mapping, k_scale, v_scale, kv_cache_dtype: str, "
    "key_cache: inout, value_cache: inout"
)
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    kv_cache_dtype: str,
    key_cache: Tensor,
    value_cache: Tensor,
) -> list[Rule]:
    """Copies token `t` of `key` and `value`, `[tokens, heads, D]`, to slot `slot_mapping[t]` of
    the caches, `[blocks, block_size, heads, D]`.

    Slot `s` is `cache[s // block_size, s % block_size]`. A negative slot is skipped, as are tokens
    beyond the end of `slot_mapping`. `kv_cache_dtype` is `"auto"`, which ignores the scales.
    """
    check_new_tokens(key, value, slot_mapping)
    checks.one_of("kv_cache_dtype", kv_cache_dtype, ("auto",))
    checks.floats(k_scale, v_scale)
    checks.same_dtype(key, key_cache, value_cache)
    checks.shape(key_cache, (None, None, *key.shape[1:]), like=key)
    checks.shape(value_cache, (*key_cache.shape[:3], value.shape[2]), like=key_cache)
    slots = key_cache.shape[0] * key_cache.shape[1]
    return [checks.indices(slot_mapping, slots, low=checks.ANY_NEGATIVE)]


def _flash_arguments(
    draw: Draw, tokens: int, heads: int, size: int, blocks: int, block_size: int
) -> dict[str, object]:
    return {
        "key": draw.normal(tokens, heads, size),
        "value": draw.normal(tokens, heads, size),
        "slot_mapping": draw.distinct(blocks * block_size, tokens),
        "k_scale": draw.array([1], dtypes.float32),
        "v_scale": draw.array([1], dtypes.float32),
        "kv_cache_dtype": "auto",
        "key_cache": draw.normal(blocks, block_size, heads, size),
        "value_cache": draw.normal(blocks, block_size, heads, size),
    }


@reshape_and_cache_flash.cases
def _flash_cases(draw: Draw) -> Iterator[Case]:
    for sizes in ((1, 3, 64, 2, 16), (0, 2, 8, 2, 4), (150, 8, 128, 12, 16), (9, 1, 46, 5, 3)):
        yield Case(str(sizes), _flash_arguments(draw, *sizes))
    slots = draw.array([0, -1, 5], dtypes.int64)
    yield Case("skipped tokens", {**_flash_arguments(draw, 5, 2, 8, 2, 4), "slot_mapping": slots})


@reshape_and_cache_flash.workloads
def _flash_workloads(draw: Draw) -> Iterator[Workload]:
    def make(draw: Draw, rows: int, width: int) -> dict[str, object]:
        return _flash_arguments(draw, rows, 8, width // 8, 256, 16)

    for rows, workload in zip(
        shapes.TIMED_ROWS, shapes.row_workloads(1024, make)(draw), strict=True
    ):
        yield workload._replace(moved_bytes=4 * rows * 1024 * draw.dtype.size)
