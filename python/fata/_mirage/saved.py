"""Saves and loads a kernel graph as JSON, in the format that docs/python.md describes. Loading
replays the statements through a builder, which checks each of them."""

import json
import math
import re
from typing import Any

from fata._dtypes import DType
from fata._graph.builder import Argument, Builder, Dims, Value
from fata._graph.layout import Order
from fata._library import InvalidError, UnsupportedError

FORMAT = 1


def dumps(builder: Builder) -> str:
    names = {port.value: f"x{index}" for index, port in enumerate(builder.inputs)}
    statements = [value for value in builder.live() if value not in names]
    names |= {value: f"v{index}" for index, value in enumerate(statements)}

    def encode(argument: Argument) -> object:
        if isinstance(argument, Value):
            return names[argument]
        # JSON has no infinity.
        return repr(argument) if argument in (math.inf, -math.inf) else argument

    sections: dict[str, list[object]] = {
        "inputs": [
            {"dims": port.value.dims, "dtype": port.value.dtype.name, "order": port.order}
            for port in builder.inputs
        ],
        "statements": [[value.op, *map(encode, value.arguments)] for value in statements],
        "outputs": [{"value": names[port.value], "order": port.order} for port in builder.outputs],
    }
    members = [f'  "format": {FORMAT}']
    for key, items in sections.items():
        lines = ",".join(f"\n    {json.dumps(item)}" for item in items)
        members.append(f'  "{key}": [{lines}\n  ]')
    return "{\n" + ",\n".join(members) + "\n}\n"


def read_integers(item: object) -> Dims:
    if not isinstance(item, list) or any(type(number) is not int for number in item):
        raise InvalidError(f"found {item!r}, expected a list of integers")
    return tuple(item)


def read_order(item: object, rank: int) -> Order:
    order = read_integers(item)
    if sorted(order) != list(range(rank)):
        raise InvalidError(f"the order {item} is not a permutation of {rank} dimensions")
    return order


def read_argument(item: Any, values: dict[str, Value]) -> Argument:
    if item in ("inf", "-inf"):
        return float(item)
    if isinstance(item, str):
        return values[item]
    return item if type(item) in (int, float) else read_integers(item)


def read_graph(saved: Any) -> Builder:
    if saved["format"] != FORMAT:
        raise UnsupportedError(f"the format is {saved['format']!r}; this Fata reads {FORMAT}")
    builder = Builder()
    values = {}
    for index, port in enumerate(saved["inputs"]):
        dims = read_integers(port["dims"])
        order = read_order(port["order"], len(dims))
        values[f"x{index}"] = builder.add_input(dims, DType[port["dtype"]], order)
    for index, (op, *arguments) in enumerate(saved["statements"]):
        if not re.fullmatch(r"\w+", op):
            raise InvalidError(f"{op!r} is no operator")
        values[f"v{index}"] = builder.apply(op, *(read_argument(a, values) for a in arguments))
    for port in saved["outputs"]:
        value = values[port["value"]]
        builder.add_output(value, read_order(port["order"], len(value.dims)))
    return builder


def loads(text: str | bytes, source: str) -> Builder:
    """`source` names the text in error messages."""
    try:
        return read_graph(json.loads(text))
    except UnsupportedError as error:
        raise UnsupportedError(f"{source}: {error}") from None
    except KeyError as error:
        raise InvalidError(f"{source}: {error} is missing or unknown") from None
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise InvalidError(f"{source}: not a saved graph: {error}") from None
