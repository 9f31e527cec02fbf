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
# No attention has more operators between its two products.
LONGEST_WALK = 64


def name_of(node: Node) -> str:
    """As "mm" for aten.mm.default. An operator of another namespace keeps that."""
    if node.op != "call_function":
        return node.op
    if node.target is operator.getitem:
        return "getitem"
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.name.removeprefix("aten::")
    return str(getattr(node.target, "__name__", node.target))


def mutates(node: Node) -> bool:
    """An operator that is not ATen's might."""
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def operand(node: Node, place: int) -> Node:
    argument = node.args[place]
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
    """If the node weighs values by a softmax: itself, and the products that make the scores."""
    if name_of(node) in FUSED_ATTENTIONS:
        return [node]
    if name_of(node) not in ("mm", "bmm"):
        return []
    weights = unviewed(factors(node)[0])
    by_hand = name_of(weights) == "div" and name_of(unviewed(operand(weights, 0))) == "exp"
    return [node, *nearest_products(weights)] if by_hand or name_of(weights) in SOFTMAXES else []


def streamed(node: Node) -> list[Node]:
    """The operands that the kernels' primitives need in memory."""
    if name_of(node) in FUSED_ATTENTIONS:
        return [operand(node, 1), operand(node, 2)]
    return [factors(node)[1]] if name_of(node) in PRODUCTS - {"mv", "dot"} else []


def is_compared(node: Node) -> bool:
    """In this graph, or perhaps by its caller, as a backward pass is."""
    return any(
        name_of(user) in COMPARISONS | {"output"}
        or (name_of(user) in VIEWS | COPIES and is_compared(user))
        for user in node.users
    )


def is_found_again(node: Node) -> bool:
    """Whether the node picks an extreme, which may later be looked for among its operand."""
    name = name_of(node)
    is_extreme_norm = name == "linalg_vector_norm" and node.args[1:2] in ((math.inf,), (-math.inf,))
    picks = is_extreme_norm or name in ("amax", "amin", "max", "min")
    return picks and is_compared(unviewed(operand(node, 0)))


def written_back(node: Node) -> Node | None:
    """For the new value of an input that nothing else reads: the copy_ that writes it there."""
    if not node.args or not isinstance(node.args[0], Node) or node.args[0].op != "placeholder":
        return None
    target = node.args[0]
    others = [user for user in target.users if user is not node and has_tensor(user)]
    writes = len(others) == 1 and name_of(others[0]) == "copy_"
    return others[0] if writes and others[0].args[:2] == (target, node) else None
