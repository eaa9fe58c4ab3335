"""The operators of `torch.ops._C` that vLLM calls on a CPU, and that its wheel for CUDA lacks.

Importing this module defines them. It needs torch and not vLLM.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infini import ops
from infini.contracts.sampling import TEMPERATURES
from infini.integrations.vllm import bookkeeping
from infini.integrations.vllm.steps import run

_LIBRARY = torch.library.Library("_C", "FRAGMENT")  # type: ignore[no-untyped-call]


def define(schema: str, function: Callable[..., Any]) -> None:
    """The operator is composite, so a recorded step sees the calls that `function` makes."""
    _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]


def _define_on_arrays(function: Callable[..., Any], types: str, result: str = "()") -> None:
    def on_tensors(*arguments: Any) -> Tensor | None:
        array = function(*[x.numpy() if isinstance(x, Tensor) else x for x in arguments])
        return None if array is None else torch.from_numpy(array)

    kinds = {"T": "Tensor", "?": "Tensor?", "i": "int", "b": "bool"}
    parameters = ", ".join(f"{kinds[kind]} x{number}" for number, kind in enumerate(types))
    define(f"{function.__name__}_cpu({parameters}) -> {result}", on_tensors)


_define_on_arrays(bookkeeping.gather_block_table, "TTTTi")
_define_on_arrays(bookkeeping.compute_slot_mapping, "TTTTTibi")
_define_on_arrays(bookkeeping.prepare_prefill_inputs, "TTTTTTT")
_define_on_arrays(bookkeeping.get_prompt_logprobs_token_ids, "iTTTT", "Tensor")
_define_on_arrays(bookkeeping.prepare_pos_seq_lens, "TTTTT")
_define_on_arrays(bookkeeping.prepare_mrope_positions, "TTTTTTT")
_define_on_arrays(bookkeeping.combine_sampled_and_draft_tokens, "TTTTTTTTii", "Tensor")
_define_on_arrays(bookkeeping.post_update, "TTT?TTT?TT")
_define_on_arrays(bookkeeping.apply_logit_bias, "TTTTTTTTTTTTb")


def _rotate(positions: Tensor, query: Tensor, key: Tensor | None, *others: Any) -> None:
    head_size, table, *options = others
    run(ops.rotary_embedding, positions, query, key, table, head_size, *options)


define(
    "rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, "
    "Tensor cos_sin_cache, bool is_neox, int rope_dim_offset=0, bool inverse=False) -> ()",
    _rotate,
)


def _gelu_tanh(out: Tensor, x: Tensor) -> None:
    run(ops.gelu, x, "tanh", out)


def _gelu_quick(out: Tensor, x: Tensor) -> None:
    torch.mul(x, torch.sigmoid(1.702 * x), out=out)


# vLLM's activations look these up when they are made.
define("gelu_new(Tensor(a!) out, Tensor x) -> ()", _gelu_tanh)
define("gelu_fast(Tensor(a!) out, Tensor x) -> ()", _gelu_tanh)
define("gelu_quick(Tensor(a!) out, Tensor x) -> ()", _gelu_quick)


def draw(
    logits: Tensor, temperatures: Any, seeds: Any, positions: Tensor, **filters: Any
) -> Tensor:
    """Returns a token for each row. `filters` may have its `top_k`, `top_p` and `min_p`."""
    out = torch.empty(len(seeds), dtype=torch.int64, device="cpu")
    temperatures = np.minimum(temperatures, np.float32(TEMPERATURES[1]))
    ops.sample_tokens(logits, temperatures, seed=seeds, offset=positions, out=out, **filters)
    return out


def _gumbel_sample(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    applies_temperature: bool,
    *precision: bool,
) -> Tensor:
    """Replaces vLLM's Gumbel sampling by our sampler. Both draw from the softmax."""
    chosen = temperatures[requests] if applies_temperature else temperatures[requests].sign()
    return draw(logits, chosen.numpy(), seeds[requests].numpy(), positions)


define(
    "gumbel_sample_cpu(Tensor logits, Tensor requests, Tensor temperatures, Tensor seeds, "
    "Tensor positions, bool applies_temperature, bool is_drafting, bool in_float64) -> Tensor",
    _gumbel_sample,
)


def _filter(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> None:
    """Hides the tokens that `sample_tokens` would not draw."""
    ordered, ids = logits.double().sort(descending=True, stable=True)
    is_hidden = torch.zeros_like(ordered, dtype=torch.bool)
    if top_k is not None:
        is_hidden = torch.arange(logits.shape[1], device="cpu") >= top_k[:, None]
    if top_p is not None:
        shares = ordered.masked_fill(is_hidden, -torch.inf).softmax(-1)
        is_hidden |= (shares.cumsum(-1) - shares >= top_p[:, None]) & (top_p[:, None] < 1)
    logits.masked_fill_(is_hidden.scatter(1, ids, is_hidden), -torch.inf)


define("cpu_topk_topp_exact(Tensor(a!) logits, Tensor? k, Tensor? p) -> ()", _filter)
define("cpu_topk_topp_sampling(Tensor(a!) logits, Tensor k, Tensor p) -> ()", _filter)
define("cpu_topk_sampling(Tensor(a!) logits, Tensor k) -> ()", lambda x, k: _filter(x, k, None))
define("cpu_topp_sampling(Tensor(a!) logits, Tensor p) -> ()", lambda x, p: _filter(x, None, p))
