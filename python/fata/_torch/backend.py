"""torch.compile(backend="fata"). A graph is planned when it is called and not when it is traced,
since the actual sizes decide what is worth a launch."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from fata._library import InvalidError
from fata._torch import explanation, nodes
from fata._torch.explanation import Left, Part
from fata._torch.plan import Planner
from fata._torch.sizes import LONGEST, Sizes, formula, has_tensor, traced

# Each set of sizes takes a compilation. After this many, further ones run in PyTorch.
MOST_PLANS = 16
# For each mode of torch.compile: whether it runs the superoptimizer.
MODES = {
    None: False,
    "default": False,
    "reduce-overhead": False,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": True,
}

Reader = Callable[[Sequence[Any]], int]


def find_symbols(module: GraphModule) -> dict[sympy.Symbol, Reader]:
    """For each symbolic size, a function that reads its value from a call's arguments."""
    readers: dict[sympy.Symbol, Reader] = {}
    for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
        found: list[tuple[Any, Reader]] = []
        if isinstance(traced(node), torch.SymInt):
            found.append((traced(node), lambda given, i=index: given[i]))  # type: ignore[misc]
        elif has_tensor(node) and traced(node).layout == torch.strided:
            for method in ("size", "stride"):
                for axis, size in enumerate(getattr(traced(node), method)()):
                    found.append((size, functools.partial(read_size, index, method, axis)))
        for size, reader in found:
            if formula(size).is_Symbol:
                readers.setdefault(formula(size), reader)
    return readers


def read_size(index: int, method: str, axis: int, given: Sequence[Any]) -> int:
    return int(getattr(given[index], method)(axis))


def find_lengths(module: GraphModule) -> dict[sympy.Expr, sympy.Symbol]:
    """Finds the attentions' key lengths that may vary without a new plan. Each is one symbol plus
    something fixed, and maps to that symbol."""
    lengths = {}
    fixed: set[sympy.Symbol] = set()
    attentions = [node for node in module.graph.nodes if nodes.is_attention(node)]
    for node in attentions:
        fixed.update(*(formula(size).free_symbols for size in traced(node).shape))
    for node in attentions:
        length = formula(traced(nodes.values_of(node)).shape[-2])
        symbols = length.free_symbols - fixed
        if len(symbols) == 1 and not (length - min(symbols)).free_symbols & symbols:
            lengths[length] = min(symbols)
    return lengths


def tie_lengths(module: GraphModule) -> None:
    """Makes the keys and the values of each fused attention share one symbolic length. Tracing
    gives them separate symbols."""
    for node in module.graph.nodes:
        if nodes.name_of(node) in nodes.FUSED_ATTENTIONS:
            keys, values = (traced(nodes.operand(node, i)).shape[-2] for i in (1, 2))
            if keys != values:  # Comparing them adds the guard that unifies the symbols.
                raise InvalidError(f"an attention has {keys} keys and {values} values")


def detach_idle_results(module: GraphModule) -> None:
    """A GPU's fused attention also hands its backward pass the state of its dropout. Without
    dropout that is never read, so it need not come from the attention. A backward graph may also
    keep an attention that nothing uses, since it might draw random numbers."""
    for node in list(module.graph.nodes):
        is_fused = nodes.name_of(node) in nodes.FUSED_ATTENTIONS
        if is_fused and not node.users and not nodes.argument(node, "dropout_p"):
            module.graph.erase_node(node)
            continue
        source = nodes.operand(node, 0) if nodes.name_of(node) == "getitem" else node
        if nodes.name_of(source) not in nodes.FUSED_ATTENTIONS or source is node:
            continue
        if nodes.argument(source, "dropout_p") or node.args[1] in (0, 1) or not has_tensor(node):
            continue
        tensor = traced(node)
        if all(isinstance(extent, int) for extent in tensor.shape):
            node.target, node.args = torch.ops.aten.empty.memory_format, (list(tensor.shape),)
            node.kwargs = {"dtype": tensor.dtype, "device": tensor.device}
    module.recompile()


class Compiled:
    """A forward or backward graph, with AOTAutograd's calling convention: one list of arguments."""

    def __init__(self, tunes: bool, module: GraphModule, _examples: object) -> None:
        # This must be an instance attribute, so that functools.wraps copies it.
        self._boxed_call = True
        self._tunes = tunes
        self._module = module
        self._plans: dict[tuple[int, ...], tuple[Callable[..., Any], list[Part | Left]]] = {}
        self._lock = threading.Lock()
        tie_lengths(module)
        detach_idle_results(module)

    @functools.cached_property
    def _symbols(self) -> tuple[dict[sympy.Symbol, Reader], list[sympy.Expr], list[Reader]]:
        """The readers of the symbols that key a plan, the varying lengths, and the readers of their
        symbols. They are found at the first call, since tracing may still unify symbols before."""
        readers = find_symbols(self._module)
        lengths = {k: v for k, v in find_lengths(self._module).items() if v in readers}
        varying = [readers.pop(symbol) for symbol in set(lengths.values())]
        return readers, list(lengths), varying

    def _plan(self, key: tuple[int, ...]) -> tuple[Callable[..., Any], list[Part | Left]]:
        with self._lock:
            if key not in self._plans:
                if len(self._plans) == MOST_PLANS:
                    return self._eager(f"it has been compiled for {MOST_PLANS} other shapes")
                fixed, lengths, _ = self._symbols
                sizes = Sizes(dict(zip(fixed, key, strict=True)), lengths)
                module, steps = Planner(self._module, sizes, self._tunes).build()
                self._plans[key] = module.forward, steps
                explanation.note_compilation()
            return self._plans[key]

    def _eager(self, reason: str) -> tuple[Callable[..., Any], list[Part | Left]]:
        return self._module.forward, [Left("the whole graph", reason)]

    def __call__(self, given: list[Any]) -> Any:
        fixed, _, varying = self._symbols
        key = tuple([read(given) for read in fixed.values()])
        if varying and max([read(given) for read in varying]) > LONGEST:
            run, steps = self._eager(f"a size is over {LONGEST}")
        else:
            run, steps = self._plans.get(key) or self._plan(key)
        explanation.note_call(steps)
        return run(*given)


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    **_hints: object,
) -> Any:
    """Dynamo may pass on other keywords of torch.compile, such as `name`. None changes a result."""
    if mode not in MODES:
        raise InvalidError(
            f"the mode is {mode!r}, expected one of {', '.join(filter(None, MODES))}"
        )
    if options:
        raise InvalidError(f"the options {', '.join(options)} are given, but Fata has none")
    compiler = functools.partial(Compiled, MODES[mode])
    compile_all = aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)
    return compile_all(module, example_inputs)
