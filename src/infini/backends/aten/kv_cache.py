"""Writing keys and values into a cache."""

from torch import Tensor

from infini.backends.aten.formulas import formula


@formula()
def reshape_and_cache_flash(
    key: Tensor, value: Tensor, slot_mapping: Tensor, key_cache: Tensor, value_cache: Tensor
) -> None:
    slots = slot_mapping.long()
    tokens = (slots >= 0).nonzero()[:, 0]
    slots, block_size = slots[tokens], max(key_cache.shape[1], 1)
    key_cache[slots // block_size, slots % block_size] = key[tokens]
    value_cache[slots // block_size, slots % block_size] = value[tokens]
