"""PyTorch's rules for the types of an operator's operands, and what Fata refuses of them."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from fata._graph.builder import Value
from fata._library import UnsupportedError
from fata._torch import rules
from fata._torch.decompose import COMPOUNDS
from fata._torch.nodes import CASTS, COMPARISONS, COPIES, PRODUCTS, SOFTMAXES
from fata._torch.sizes import DTYPES, dtype_of, has_tensor, traced

# These operators keep a Python number in float32 when the tensor has a 16-bit type.
ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "addmm", "baddbmm"}
# Tracing accepts integer tensors for these operators, but eager raises.
ONLY_REALS = {"silu", "gelu", "gelu_backward", *SOFTMAXES, *COMPOUNDS}


def check_types(node: Node, name: str) -> None:
    """Refuses the types for which a tensor program's result would differ from PyTorch's."""
    result = traced(node)
    given = [traced(source) for source in node.all_input_nodes if has_tensor(source)]
    if any(t.device != result.device and (t.dim() or not t.is_cpu) for t in given):
        raise UnsupportedError("its tensors are on different devices")
    if result.device.type not in ("cpu", "cuda", "meta"):
        raise UnsupportedError(f"Fata does not run on {result.device.type}")
    if name in ONLY_REALS and not given[0].dtype.is_floating_point:
        raise UnsupportedError("Fata has this operator only for reals")
    if name in PRODUCTS and result.is_cuda and not result.dtype.is_floating_point:
        raise UnsupportedError("PyTorch multiplies no integer matrices on a GPU")
    subtracts_bools = name in ("sub", "rsub") and any(t.dtype == torch.bool for t in given)
    if subtracts_bools or (result.dtype == torch.bool and name not in rules.LOGICAL):
        raise UnsupportedError("Fata has no such operator on bools")
    truncates = result.dtype in (torch.int32, torch.int64) and name in CASTS | {
        "fill",
        "masked_fill",
        "copy",
        "slice_scatter",
        "select_scatter",
    }
    if truncates and given[-1].dtype.is_floating_point:
        raise UnsupportedError(f"Fata's cast to {result.dtype} would saturate")
    if name == "view" and given[0].dtype != result.dtype:
        raise UnsupportedError("it reads bytes as another type")
    if name in ("index", "index_put") and any(tensor.dtype == torch.bool for tensor in given[1:]):
        raise UnsupportedError("it indexes by a mask")


def stand_in(argument: Any) -> Any:
    """A tensor or number that torch.result_type treats like the argument."""
    value = traced(argument) if isinstance(argument, Node) else argument
    if isinstance(value, torch.Tensor):
        return torch.empty([1] * value.dim(), dtype=value.dtype, device="meta")
    return 0.0 if isinstance(value, (float, torch.SymFloat)) else 0


def common_type(node: Node, name: str) -> torch.dtype:
    """The type that PyTorch computes the operator in."""
    if name in COMPARISONS:
        return torch.result_type(*map(stand_in, node.args))
    dtype: torch.dtype = traced(node).dtype
    return dtype


def numbers_of(node: Node, args: Any, kwargs: Any) -> Iterator[float]:
    """The numbers among the arguments that stand for elements, and not for axes or extents."""
    assert isinstance(node.target, torch._ops.OpOverload)
    for index, parameter in enumerate(node.target._schema.arguments):
        given = args[index] if index < len(args) else kwargs.get(parameter.name)
        is_element = str(parameter.type) in ("number", "Optional[number]", "Tensor")
        if is_element and isinstance(given, (int, float)):
            yield given


def check_numbers(node: Node, name: str, args: Any, kwargs: Any) -> None:
    """Refuses a number that the operator's type cannot hold: PyTorch may raise, wrap or
    saturate."""
    dtype = common_type(node, name)
    if dtype == torch.bool:
        return
    limits: torch.finfo | torch.iinfo
    if dtype.is_floating_point:
        limits = torch.finfo(torch.float32 if name in ARITHMETIC else dtype)
    else:
        limits = torch.iinfo(dtype)
    for number in numbers_of(node, args, kwargs):
        is_infinity = dtype.is_floating_point and abs(number) == math.inf
        if not is_infinity and not limits.min <= number <= limits.max:
            raise UnsupportedError(f"{number} is no finite {dtype}")


def promoted(c: rules.Call, node: Node, name: str, args: Any) -> list[Any]:
    """The operands, in the types that PyTorch computes on. A real is narrowed only to be compared:
    elsewhere more precision does no harm."""
    assert isinstance(node.target, torch._ops.OpOverload)
    compares = name in COMPARISONS or name in ("argmax", "argmin")
    if compares:
        args = [
            c.cast(x, dtype_of(source)) if isinstance(source, Node) and has_tensor(source) else x
            for x, source in zip(args, node.args, strict=True)
        ]
    is_elementwise = torch.Tag.pointwise in node.target.tags or name in ("rsub", "floor_divide")
    keeps_types = name in COPIES | {"masked_fill", "isnan", "copy"} or name.startswith("logical_")
    if not is_elementwise or keeps_types:
        return list(args)
    common = DTYPES.get(common_type(node, name))
    if common is None:
        raise UnsupportedError("Fata lacks the operands' common type")

    def converted(index: int, x: Any) -> Any:
        if not isinstance(x, Value) or (name, index) == ("where", 0):
            return x
        # The builder rounds a compared operand if it still has its 16-bit type.
        converts = x.dtype.is_integer or common.is_narrow == compares
        return c.cast(x, common) if converts else x

    return [converted(index, x) for index, x in enumerate(args)]
