"""Traces one token of a model, at a position that has no value."""

import gc
import inspect
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fata._export import interfaces
from fata._export.borrowing import StandIns, borrowed
from fata._export.recorder import Recorder, Traced, constant, module_at
from fata._export.spellings import truncate
from fata._library import FataError, UnsupportedError
from fata._torch.nodes import name_of

Tensor = torch.Tensor

POSITION_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# The context of a model whose config names none.
DEFAULT_POSITIONS = 4096
MOST_POSITIONS = 2**24
# Code that takes another path sooner than this is refused. Later, the context ends there.
LEAST_POSITIONS = 16


@dataclass(frozen=True)
class Stored:
    """A tensor of the checkpoint, or a stack of them. It is the argument of a `weight` node."""

    name: str
    stack: tuple[str, str] | None = None  # What comes before and after a matrix's index.
    head_name: str | None = None  # What the checkpoint would call a head that is tied to it.


def weight() -> None:
    """The targets of the nodes that a step starts from."""


def token() -> None: ...


def position() -> None: ...


# Records the weight that has these names in the model.
Binder = Callable[[Recorder, Sequence[str], Tensor], Tensor]


def by_own_name(recorder: Recorder, names: Sequence[str], x: Tensor) -> Tensor:
    stored = Stored(names[0], head_name=names[-1] if names[1:] else None)
    return recorder.capture(weight, (stored,), x.shape)


@dataclass
class Step:
    graph: Graph
    logits: Node
    positions: int
    gives_position_ids: bool
    # The modules and attributes that were given a traced tensor. Later steps may not read them.
    kept: list[tuple[str, str]]


class RefusalError(UnsupportedError):
    """It names its module."""


def refusal(module: str, what: object) -> RefusalError:
    return RefusalError(f"cannot export {module or 'the model'}: {what}")


def sources_of(node: Node) -> set[Any]:
    """Which of weight, token and position the node depends on."""
    pending, seen = [node], {node}
    while pending:
        fresh = set(pending.pop().all_input_nodes) - seen
        pending += fresh
        seen |= fresh
    return {each.target for each in seen} & {weight, token, position}


def evaluate(node: Node, at: Tensor, known: dict[Node, Any] | None = None) -> Any:
    """The value at a position, of a node that depends on no weight. The token is 0."""
    known = {} if known is None else known
    if node not in known:
        if node.target is constant:
            known[node] = node.meta["values"]
        elif node.target in (token, position):
            known[node] = at if node.target is position else torch.zeros(1, 1, dtype=torch.int64)
        else:
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: evaluate(x, at, known))
            function: Any = Tensor.long if node.target is truncate else node.target
            known[node] = function(*args, **kwargs)
    return known[node]


def value_at_start(node: Node) -> Any:
    """The number that Python gets for a node, which is that of position 0."""
    if sources_of(node) - {position}:
        raise UnsupportedError("item: Python code depends on a tensor's value")
    return evaluate(node, torch.tensor(0)).item()


def at_each_position(node: Node, positions: int) -> Tensor:
    values: Tensor = torch.vmap(lambda at: evaluate(node, at))(torch.arange(positions))
    return values.flatten()


def first_of(flags: Tensor) -> int:
    return int(flags.int().argmax()) if flags.any() else len(flags)


def lookups(graph: Graph) -> Iterator[tuple[Node, int]]:
    """Each single index into a table, with the table's length."""
    for node in graph.nodes:
        name, args = name_of(node), node.args
        if name == "embedding":
            found = [(args[1], 0)]
        elif name in ("index_select", "gather"):
            found = [(args[2], args[1])]
        else:
            found = [(x, axis) for axis, x in enumerate(args[1]) if x] if name == "index" else []
        for index, axis in found:
            if index.meta["val"].numel() == 1 and index.target is not token:
                yield index, args[0].meta["val"].shape[axis]


def kept_tensors(table: dict[str, Any]) -> Iterator[tuple[str, Traced]]:
    for key, value in table.items():
        inner = value.values() if isinstance(value, dict) else [value]
        yield from ((key, each) for each in inner if isinstance(each, Traced))


def has_own_attention(model: Any) -> bool:
    function = ALL_ATTENTION_FUNCTIONS.get(model.config.get_text_config()._attn_implementation)
    return bool(function) and not function.__module__.startswith(("transformers.", "kernels."))


def cause_of(error: Exception) -> object:
    if isinstance(error, FataError):
        return error
    if isinstance(error, AttributeError) and isinstance(error.obj, interfaces.StepCache):
        return interfaces.needs_state(str(error.name))
    frames = reversed(traceback.extract_tb(error.__traceback__))
    homes = tuple(f"{Path(each).parent}/" for each in (torch.__file__, __file__))
    own = next((each for each in frames if not each.filename.startswith(homes)), None)
    place = f"{Path(own.filename).name}:{own.lineno}" if own else "its code"
    return f"{place} raised {error!r}"


def keywords_of(model: Any) -> Collection[str]:
    return inspect.signature(type(model).forward).parameters


def call_model(
    model: Any, recorder: Recorder, cache: interfaces.StepCache, gives_position_ids: bool
) -> Any:
    name = "cache_params" if "cache_params" in keywords_of(model) else "past_key_values"
    keywords = {name: cache, "use_cache": True}
    if gives_position_ids:
        at = cache.position.clone().view(1, 1)
        keywords["position_ids"] = at + torch.arange(cache.tokens) if cache.tokens > 1 else at
    keywords["attention_mask"] = torch.ones(1, cache.positions, dtype=torch.int64)
    return model(recorder.capture(token, (), (1, cache.tokens), torch.int64), **keywords)


class Tracer:
    """Runs the model until its settings fit: who adds the past, and how the position is given."""

    def __init__(self, model: Any, bind: Binder) -> None:
        self._model, self._bind = model, bind
        self._names = {id(module): name for name, module in model.named_modules()}
        config = model.config.get_text_config()
        named = (getattr(config, key, None) for key in POSITION_KEYS)
        self._positions = min(
            next((n for n in named if n and n > 0), DEFAULT_POSITIONS), MOST_POSITIONS
        )
        self._attention = None if has_own_attention(model) else "eager"
        self._waits = bool(self._attention and model._can_set_attn_implementation())
        self._gives_position_ids = False
        self._decisions: list[Node] = []
        self._kept: list[tuple[str, str]] = []
        self._is_bypassed = False

    def _decide(self, node: Node) -> Any:
        value = value_at_start(node)
        self._decisions.append(node)
        return value

    def _call(self, recorder: Recorder) -> Node:
        at = recorder.capture(position, (), (), torch.int64)
        cache = interfaces.StepCache(self._model.config, at, self._positions, self._waits)
        recorder.cache = cache
        try:
            output = call_model(self._model, recorder, cache, self._gives_position_ids)
        finally:
            self._is_bypassed = cache.is_pending or cache.is_bypassed
            recorder.cache = None
        for layer in cache.layers:
            if kept := next(kept_tensors(vars(layer)), None):
                raise refusal(kept[1].node.meta["module"], interfaces.needs_state(kept[0]))
        for name, module in self._model.named_modules():
            self._kept += [(name, key) for key, _ in kept_tensors(module._buffers | vars(module))]
        logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", None)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != (1, 1):
            raise UnsupportedError("it gives no logits [batch, tokens, vocabulary]")
        return logits.clone().node  # type: ignore[attr-defined,no-any-return]

    def _record(self) -> tuple[Recorder, Node]:
        recorder = Recorder(self._names, self._decide)
        stand_ins = StandIns(self._model, lambda names, x: self._bind(recorder, names, x))
        attention = interfaces.NAME if self._waits else self._attention
        self._decisions, self._kept = [], []
        try:
            lent = borrowed(self._model, attention, interfaces.NAME)
            with lent, torch.inference_mode(), recorder, stand_ins:
                return recorder, self._call(recorder)
        except RefusalError:
            raise
        except Exception as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            raise refusal(module_at(frames[-1], self._names), cause_of(error)) from error
        finally:
            stand_ins.made.clear()

    def _valid_positions(self, graph: Graph | None) -> int:
        """How many positions take the traced path, and lie within the model's tables."""
        end = self._positions
        for index, length in lookups(graph) if graph else ():
            if sources_of(index) in ({position}, {position, token}):
                end = first_of(at_each_position(index, end) >= length)
        for node in self._decisions:
            values = at_each_position(node, end)
            same = first_of(values != values[0])
            if same < min(LEAST_POSITIONS, end):
                raise refusal(node.meta["module"], "item: Python code depends on the position")
            end = same
        return end

    def _attempt(self) -> Step:
        try:
            recorder, logits = self._record()
        except UnsupportedError:
            self._valid_positions(None)
            raise
        positions = self._valid_positions(recorder.graph)
        if recorder.keepers():
            gc.collect()
        for module in recorder.keepers()[:1]:
            raise refusal(module, "its code or a hook keeps a tensor after the step")
        return Step(recorder.graph, logits, positions, self._gives_position_ids, self._kept)

    def _fitted(self) -> Step:
        while True:
            try:
                step = self._attempt()
            except UnsupportedError:
                if not self._is_bypassed:
                    raise
            if self._is_bypassed:
                self._waits = self._is_bypassed = False
            elif 1 < step.positions < self._positions:
                self._positions = step.positions
            else:
                return step

    def trace(self) -> Step:
        """A model knows best how its positions count, but may work that out with Python numbers."""
        try:
            return self._fitted()
        except UnsupportedError:
            if "position_ids" not in keywords_of(self._model):
                raise
        self._gives_position_ids = True
        return self._fitted()


def trace(model: Any, bind: Binder = by_own_name) -> Step:
    return Tracer(model, bind).trace()
