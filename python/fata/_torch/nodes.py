"""Facts about the nodes of an ATen graph that hold for all sizes."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fata._torch.sizes import has_tensor, traced

CASTS = {"_to_copy", "prims::convert_element_type"}
RESHAPES = {"view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze"}
COPIES = {
    "alias",
    "detach",
    "clone",
    "contiguous",
    "lift_fresh_copy",
} | CASTS
PERMUTES = {"t", "transpose", "permute"}
SPLITS = {"split", "split_with_sizes", "unbind"}
VIEWS = RESHAPES | PERMUTES | SPLITS | {"alias", "detach", "expand", "slice", "select", "getitem"}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot"}
APPENDS = {"index_copy", "index_put"}
FILLS = {"full_like", "zeros_like", "ones_like", "new_full", "new_zeros", "new_ones", "fill"}
COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
# They may give integers, but cost too much to be computed twice.
INTEGER_REDUCERS = {
    "argmax",
    "argmin",
    "sum",
    "max",
    "min",
    "amax",
    "amin",
    "topk",
    "sort",
    "scatter",
}
SOFTMAXES = {"_softmax", "_safe_softmax"}
FUSED_ATTENTIONS = {
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
}
ATTENTION_GRADIENTS = {f"{name}_backward" for name in FUSED_ATTENTIONS}
# The arguments of those that only dropout and nested tensors need.
IDLE_ARGUMENTS = {"philox_seed", "philox_offset", "cum_seq_q", "cum_seq_k", "max_q", "max_k"}


def name_of(node: Node) -> str:
    """The operator's name, as "mm" for aten.mm.default. Any other namespace stays in the name."""
    if node.op != "call_function":
        return node.op
    if node.target is operator.getitem:
        return "getitem"
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.name.removeprefix("aten::")
    return str(getattr(node.target, "__name__", node.target))


def mutates(node: Node) -> bool:
    """Whether the node may write an operand. A higher-order operator is assumed to."""
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def operand(node: Node, index: int) -> Node:
    given = node.args[index]
    assert isinstance(given, Node)
    return given


def needed_arguments(node: Node) -> tuple[Any, ...]:
    """The positional arguments, with None for those that no rule reads."""
    if name_of(node) not in ATTENTION_GRADIENTS:
        return node.args
    assert isinstance(node.target, torch._ops.OpOverload)
    given = zip(node.target._schema.arguments, node.args, strict=False)
    return tuple(None if parameter.name in IDLE_ARGUMENTS else x for parameter, x in given)


def read_by(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((needed_arguments(node), node.kwargs), found.append)
    return list(dict.fromkeys(found))


def argument(node: Node, name: str) -> Any:
    """The operator's argument of that name, or None if it is not given."""
    assert isinstance(node.target, torch._ops.OpOverload)
    names = (parameter.name for parameter in node.target._schema.arguments)
    return (dict(zip(names, node.args, strict=False)) | node.kwargs).get(name)


def factors(product: Node) -> tuple[Node, Node]:
    return operand(product, -2), operand(product, -1)


def unviewed(node: Node) -> Node:
    """The node whose elements this one only rearranges, copies or casts."""
    while name_of(node) in VIEWS | COPIES and has_tensor(operand(node, 0)):
        node = operand(node, 0)
    return node


def is_real(node: Node) -> bool:
    return has_tensor(node) and bool(traced(node).dtype.is_floating_point)


def is_attention(node: Node) -> bool:
    """Whether the node is a fused attention, or multiplies a softmax by values."""
    if name_of(node) not in ("mm", "bmm"):
        return name_of(node) in FUSED_ATTENTIONS
    weights = unviewed(factors(node)[0])
    by_hand = name_of(weights) == "div" and name_of(unviewed(operand(weights, 0))) == "exp"
    return by_hand or name_of(weights) in SOFTMAXES


def values_of(attention: Node) -> Node:
    return operand(attention, 2 if name_of(attention) in FUSED_ATTENTIONS else -1)


def is_compared(node: Node) -> bool:
    """Whether this graph compares the node, or returns it to a caller that might, as a backward
    pass does."""
    return any(
        name_of(user) in COMPARISONS | {"output"}
        or (name_of(user) in VIEWS | COPIES and is_compared(user))
        for user in node.users
    )


def is_found_again(node: Node) -> bool:
    """Whether the node takes a maximum or minimum that may later be compared with its operand, as
    in `x == x.amax()`. The backward pass of amax does that, and ranks compare each two elements."""
    name = name_of(node)
    is_extreme_norm = name == "linalg_vector_norm" and node.args[1:2] in ((math.inf,), (-math.inf,))
    picks = is_extreme_norm or name in ("amax", "amin", "max", "min")
    return name in ("topk", "sort") or (picks and is_compared(unviewed(operand(node, 0))))


def written_back(node: Node) -> Node | None:
    """Recognizes an update in place, which tracing spells `input.copy_(node(input, ...))`. Returns
    that copy_, unless something else reads the old input."""
    if not node.args or not isinstance(node.args[0], Node) or node.args[0].op != "placeholder":
        return None
    target = node.args[0]
    others = [user for user in target.users if user is not node and has_tensor(user)]
    writes = len(others) == 1 and name_of(others[0]) == "copy_"
    return others[0] if writes and others[0].args[:2] == (target, node) else None
