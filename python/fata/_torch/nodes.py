"""Facts about the nodes of an ATen graph that hold for all sizes."""

import math
import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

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
SOFTMAXES = {"_softmax", "_safe_softmax"}
FUSED_ATTENTIONS = {
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
}
# Bounds the search for the product of the scores. No attention has more operators after that one.
LONGEST_WALK = 64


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
    argument = node.args[index]
    assert isinstance(argument, Node)
    return argument


def factors(product: Node) -> tuple[Node, Node]:
    return operand(product, -2), operand(product, -1)


def unviewed(node: Node) -> Node:
    """The node whose elements this one only rearranges, copies or casts."""
    while name_of(node) in VIEWS | COPIES and has_tensor(operand(node, 0)):
        node = operand(node, 0)
    return node


def is_real(node: Node) -> bool:
    return has_tensor(node) and bool(traced(node).dtype.is_floating_point)


def nearest_products(start: Node) -> Iterator[Node]:
    pending, seen = [start], {start}
    while pending and len(seen) < LONGEST_WALK:
        node = pending.pop(0)
        if name_of(node) in PRODUCTS:
            yield node
        else:
            fresh = [n for n in node.all_input_nodes if is_real(n) and n not in seen]
            pending += fresh
            seen.update(fresh)


def attention_parts(node: Node) -> list[Node]:
    """If the node is a fused attention, or multiplies a softmax by values, returns it and the
    products that make its scores. Otherwise the list is empty."""
    if name_of(node) in FUSED_ATTENTIONS:
        return [node]
    if name_of(node) not in ("mm", "bmm"):
        return []
    weights = unviewed(factors(node)[0])
    by_hand = name_of(weights) == "div" and name_of(unviewed(operand(weights, 0))) == "exp"
    return [node, *nearest_products(weights)] if by_hand or name_of(weights) in SOFTMAXES else []


def streamed(node: Node) -> list[Node]:
    """The operands that a fast kernel streams from memory: a matrix, or keys and values."""
    if name_of(node) in FUSED_ATTENTIONS:
        return [operand(node, 1), operand(node, 2)]
    return [factors(node)[1]] if name_of(node) in PRODUCTS - {"mv", "dot"} else []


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
    in `x == x.amax()`. The backward pass of amax does that."""
    name = name_of(node)
    is_extreme_norm = name == "linalg_vector_norm" and node.args[1:2] in ((math.inf,), (-math.inf,))
    picks = is_extreme_norm or name in ("amax", "amin", "max", "min")
    return picks and is_compared(unviewed(operand(node, 0)))


def written_back(node: Node) -> Node | None:
    """Recognizes an update in place, which tracing spells `input.copy_(node(input, ...))`. Returns
    that copy_, unless something else reads the old input."""
    if not node.args or not isinstance(node.args[0], Node) or node.args[0].op != "placeholder":
        return None
    target = node.args[0]
    others = [user for user in target.users if user is not node and has_tensor(user)]
    writes = len(others) == 1 and name_of(others[0]) == "copy_"
    return others[0] if writes and others[0].args[:2] == (target, node) else None
