"""Records what PyTorch code does to tensors that have no values, as a functional ATen graph.

An operator whose operands all have values just runs. So tables, sizes and branches that follow from
the config become constants, and only what depends on a weight, token or position is recorded."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import getitem
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fata._export.spellings import on_pairs, spelling_of
from fata._library import UnsupportedError

Tensor = torch.Tensor
aten = torch.ops.aten


class Layout(NamedTuple):
    """All that PyTorch needs of an operand to work out a result's shape."""

    dims: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(x: Tensor) -> "Layout":
        return Layout(tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype)

    def meta(self) -> Tensor:
        span = sum((n - 1) * stride for n, stride in zip(self.dims, self.strides, strict=True))
        memory = torch.empty(self.offset + span + 1, dtype=self.dtype, device="meta")
        return memory.as_strided(self.dims, self.strides, self.offset)


@dataclass
class Memory:
    """What views share. `node` has the present contents, which lie as `layout` says."""

    node: Node
    layout: Layout
    writes: int = 0

    def places(self, view: Layout) -> Tensor:
        """For each element of the view, its row-major index in `node`."""
        count = self.layout.meta().numel()
        indices = torch.empty(count, dtype=torch.int64)
        indices.as_strided(*self.layout[:3]).copy_(torch.arange(count).view(self.layout.dims))
        return indices.as_strided(*view[:3]).flatten()


class Traced(Tensor):
    """A tensor with no values. It claims to be on the CPU, where the model's code then makes its
    constants."""

    recorder: "Recorder"
    node: Node
    memory: Memory
    writes: int  # How many of the memory's writes `node` shows.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> Any:
        raise UnsupportedError("a tensor of a traced step has no values")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"traced tensor of shape {list(self.shape)}"


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    kind = type(nest)
    if kind in (tuple, list):
        return kind([map_leaves(function, each) for each in nest])
    if kind is dict:
        return {key: map_leaves(function, each) for key, each in nest.items()}
    return function(nest)


def unbroadcast(x: Tensor) -> Tensor:
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def frozen(nest: Any) -> Any:
    """A key for a call's arguments. 1, 1.0 and True give results of different types."""
    if isinstance(nest, tuple | list):
        return tuple(map(frozen, nest))
    if isinstance(nest, Node):
        return nest.meta["layout"]
    return type(nest), nest


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for each in *args, *kwargs.values():
        for x in each if isinstance(each, list | tuple) else (each,):
            if isinstance(x, Tensor):
                yield x


def module_at(frame: FrameType | None, names: Mapping[int, str]) -> str:
    """The name of the innermost module that is being called."""
    while frame:
        is_call = frame.f_code.co_name == "_call_impl"
        if is_call and (name := names.get(id(frame.f_locals.get("self")))) is not None:
            return name
        frame = frame.f_back
    return ""


@functools.cache
def is_composite(op: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def out_of_place(op: Any) -> Callable[..., Tensor]:
    name = op._schema.name.removeprefix("aten::")
    if name == "copy_":
        return lambda x, source, *_: source.to(x.dtype).expand(x.shape)
    if name == "zero_":
        return torch.zeros_like
    plain = getattr(getattr(aten, name[:-1], None), op._overloadname, None)
    if not name.endswith("_") or plain is None or torch.Tag.inplace_view in op.tags:
        raise UnsupportedError(f"{name}: Fata cannot follow this change in place")
    return plain  # type: ignore[no-any-return]


class Recorder(TorchDispatchMode):
    """`decide` gives the number that a node stands for, when Python asks for it."""

    def __init__(self, names: Mapping[int, str], decide: Callable[[Node], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self.cache: Any = None  # For the attention function, which transformers gives none.
        self._names, self._decide = names, decide
        self._results: dict[Any, Any] = {}
        # Tensors with values that a traced one has been written to, by their storage's address.
        self._overwritten: dict[int, tuple[Any, Memory]] = {}
        self._made: list[tuple[weakref.ref[Tensor], str]] = []

    def add(self, target: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> Node:
        node = self.graph.call_function(target, tuple(args), kwargs)
        node.meta.update(val=result, module=module_at(sys._getframe(), self._names))
        if isinstance(result, Tensor):
            node.meta["layout"] = Layout.of(result)
        return node

    def wrap(self, node: Node, memory: Memory | None = None) -> Traced:
        dims, strides, offset, dtype = layout = node.meta["layout"]
        x: Traced = Tensor._make_wrapper_subclass(
            Traced, dims, strides, offset, dtype=dtype, device=torch.device("cpu")
        )
        x.recorder, x.node, x.memory = self, node, memory or Memory(node, layout)
        x.writes = x.memory.writes
        self._made.append((weakref.ref(x), node.meta["module"]))
        return x

    def capture(
        self, target: Any, args: tuple[Any, ...], dims: Any, dtype: torch.dtype = torch.float32
    ) -> Traced:
        """Records an operator that ATen lacks."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            result = torch.empty(dims, dtype=dtype, device="meta")
            return self.wrap(self.add(target, map_leaves(self._read, args), {}, result))

    def keepers(self) -> list[str]:
        """The modules whose traced tensors something still refers to."""
        return [module for made, module in self._made if made() is not None]

    def _memory_of(self, x: Tensor) -> Memory | None:
        if isinstance(x, Traced):
            return x.memory
        found = self._overwritten and self._overwritten.get(x.untyped_storage().data_ptr())
        return found[1] if found else None

    def _constant(self, x: Tensor) -> Node:
        node = self.add(constant, (), {}, Layout.of(x).meta())
        # Broadcast axes stay so, since a mask may be large.
        node.meta["values"] = unbroadcast(x).clone().expand(x.shape)
        return node

    def _read(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        memory = self._memory_of(x)
        if memory is None:
            return self._constant(x)
        if isinstance(x, Traced) and x.writes == memory.writes:
            return x.node
        # The node gets the view's own layout, from which the views of it are worked out.
        layout, node = Layout.of(x), memory.node
        if layout != memory.layout:
            places = memory.places(layout)
            is_whole = torch.equal(places, torch.arange(memory.layout.meta().numel()))
            with self:
                flat = self.wrap(node).flatten()
                view = (flat if is_whole else flat.index_select(0, places)).view(x.shape)
            node = self._read(view)
        return self.add(aten.alias.default, (node,), {}, layout.meta())

    def _merged(self, memory: Memory, view: Layout, value: Tensor) -> Tensor:
        """The memory's contents once `value` is written to the view."""
        dims, old, places = memory.layout.dims, self.wrap(memory.node), memory.places(view)
        every = torch.arange(old.numel()).view(dims)
        corners = [torch.unravel_index(places[end], dims) for end in (0, -1)]
        for axis, (first, last) in enumerate(zip(*corners, strict=True)):
            start, end = int(first), int(last) + 1
            if start < end and torch.equal(
                places, every.narrow(axis, start, end - start).flatten()
            ):
                with self:
                    before, part, after = old.tensor_split([start, end], axis)
                    return torch.cat([before, value.reshape(part.shape), after], axis)
        sources = torch.full((old.numel(),), -1)
        sources[places] = torch.arange(len(places))
        with self:
            value = value.flatten().index_select(0, sources.clamp(min=0))
            return torch.where(sources >= 0, value, old.flatten()).view(dims)

    def _write(self, x: Tensor, value: Tensor) -> None:
        memory = self._memory_of(x)
        if memory is None:
            storage = x.untyped_storage()
            whole = x.as_strided((storage.nbytes() // x.element_size(),), (1,), 0)
            memory = Memory(self._constant(whole), Layout.of(whole))
            self._overwritten[storage.data_ptr()] = storage, memory
            kept = x if x._base is None else x._base
            self._made.append((weakref.ref(kept), memory.node.meta["module"]))
        if Layout.of(x) != memory.layout:
            value = self._merged(memory, Layout.of(x), value)
        memory.node = self._read(value)
        memory.writes += 1

    def _result(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The result on the meta device. Layers repeat, and PyTorch is slow to work one out."""
        key = op, frozen(args), frozen(list(kwargs.items()))
        if key not in self._results:
            args, kwargs = map_leaves(
                lambda x: x.meta["layout"].meta() if isinstance(x, Node) else x, (args, kwargs)
            )
            try:
                self._results[key] = op(*args, **kwargs)
            except NotImplementedError as error:
                name = op._schema.name.removeprefix("aten::")
                raise UnsupportedError(f"{name}: its result's shape depends on values") from error
        return self._results[key]

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        memory = self._memory_of(args[0]) if op.is_view else None
        kwargs = {key: value for key, value in kwargs.items() if key != "device"}
        args, kwargs = map_leaves(self._read, (args, kwargs))
        results = self._result(op, args, kwargs)
        node = self.add(op, args, kwargs, results)

        def tensor(result: Tensor, index: int | None) -> Tensor:
            if not result.numel():
                return torch.empty(result.shape, dtype=result.dtype)
            own = node if index is None else self.add(getitem, (node, index), {}, result)
            return self.wrap(own, memory)

        if isinstance(results, Tensor):
            return tensor(results, None)
        return type(results)([tensor(result, index) for index, result in enumerate(results)])

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_traced = any(self._memory_of(x) for x in tensors_in(args, kwargs))
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if is_composite(op) and (is_traced or is_random):
            with self:
                return op.decompose(*args, **kwargs)
        if is_random and "attention" not in op.name():
            raise UnsupportedError(f"{op._schema.name.removeprefix('aten::')}: it is random")
        if not is_traced or (op.is_view and not isinstance(args[0], Traced)):
            return op(*args, **kwargs)
        if op is aten._local_scalar_dense.default:
            return self._decide(self._read(args[0]))
        if op._schema.is_mutable:
            with self:
                value = out_of_place(op)(*args, **kwargs).to(args[0].dtype)
            self._write(args[0], value)
            return args[0]
        is_complex = any(x.is_complex() for x in tensors_in(args, kwargs))
        if spelling := functools.partial(on_pairs, op) if is_complex else spelling_of(op):
            with self:
                result = spelling(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return self._record(op, args, kwargs)


def constant() -> None:
    """The target of a node whose meta has its "values"."""
