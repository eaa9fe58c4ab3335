"""Mends what torch 2.13's Inductor gets wrong about a custom operator that writes to a tensor."""

import functools
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_mutable_args
from torch._inductor import lowering, pattern_matcher
from torch._inductor.fx_passes import post_grad
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.virtualized import V
from torch._library.utils import zip_schema
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves, tree_map

from infini.integrations.dispatcher import NAME, TWINS, views

_ATEN = torch.ops.aten
_WRITES = [
    torch.ops.higher_order.auto_functionalized,
    torch.ops.higher_order.auto_functionalized_v2,
]


def install() -> None:
    for operator in (_ATEN.sym_storage_offset.default, views.byte_offset):
        lowering.lowerings.setdefault(operator, _traced_offset)
    pattern: Any = pattern_matcher.CallFunctionVarArgs(_WRITES)
    last_pass: Any = post_grad.pass_patterns[-1]
    pattern_matcher.register_graph_pattern(pattern, _is_ours, pass_dict=last_pass)(_prepare)


def _traced_offset(*tensors: object) -> Any:
    """Returns the byte offset that was found while tracing. Without this lowering, Inductor would
    ask a stand-in tensor for its offset, and compile in 0."""
    offset = V.graph.current_node.meta["val"]
    return offset.node.expr if isinstance(offset, torch.SymInt) else offset


def _is_ours(match: Any) -> bool:
    return match.nodes[0].args[0].namespace in (NAME, TWINS)


def _prepare(match: Any, operator: Any, /, **keywords: Any) -> None:
    (write,) = match.nodes
    _lower_after_readers(operator)
    _, traced = write.meta.get("eager_input_vals", ((), {}))
    for name in ["_all_bases"] if "_all_bases" in keywords else get_mutable_args(operator)[0]:
        tensors = write.kwargs[name]
        examples = traced.get(name, tree_map(lambda _: None, tensors))
        write.update_kwarg(name, tree_map(functools.partial(_set_apart, write), tensors, examples))


@functools.cache
def _lower_after_readers(operator: Any) -> None:
    """Registers a lowering that runs the operator after the readers of what it overwrites. Inductor
    would otherwise queue the operator before the unfinished ones."""
    inductor: Any = lowering
    inductor.make_fallback(operator, inductor.constrain_to_fake_tensors, warn=False)
    fallback = inductor.lowerings[operator]

    def lower(*arguments: Any, **keywords: Any) -> Any:
        for declared, value in zip_schema(operator._schema, arguments, keywords):
            if declared.is_write and value is not None:
                for tensor in tree_leaves(value):
                    tensor.realize()
                    V.graph.mark_buffer_mutated(tensor.get_name())
        return fallback(*arguments, **keywords)

    inductor.lowerings[operator] = lower


def _set_apart(write: Node, tensor: Node | None, traced: torch.Tensor | None) -> Node | None:
    """Gives a written tensor memory of its own, where Inductor would put it inside another."""
    if tensor is None or not (_has_moved(tensor, traced) or _may_lie_in_concatenation(tensor)):
        return tensor
    with write.graph.inserting_before(write):
        copy = write.graph.call_function(_ATEN.clone.default, (tensor,))
    with V.fake_mode:
        copy.meta["val"] = tensor.meta["val"].clone()
    return copy


def _has_moved(tensor: Node, traced: torch.Tensor | None) -> bool:
    """Whether the tensor's storage offset may differ from the traced one. Inductor replaces a clone
    by its source, and then copies the source from the clone's offset."""
    offset = tensor.meta["val"].storage_offset()
    return traced is not None and not statically_known_true(offset == traced.storage_offset())


def _may_lie_in_concatenation(tensor: Node) -> bool:
    """Whether Inductor may place the tensor inside the result of a `cat`. Inductor computes each
    input of a `cat` directly in that result, even if the input is written later."""
    is_written = any(source.target in _WRITES for source in tensor.all_input_nodes)
    if tensor.op != "call_function" or is_written:  # It has memory of its own already.
        return False
    joins = tensor.graph.find_nodes(op="call_function", target=_ATEN.cat.default)
    storage = get_node_storage(tensor)
    return any(get_node_storage(part) == storage for cat in joins for part in cat.all_input_nodes)
