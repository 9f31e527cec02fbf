"""fata.explain, which says what torch.compile(backend="fata") does with a function."""

from collections.abc import Callable
from typing import Any

from fata._torch.explanation import Explanation, listening


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls a function or module once under torch.compile, with all its side effects, and tells
    what ran where. One that is compiled already keeps its options."""
    import torch

    from fata._torch.backend import backend

    inner = getattr(function, "forward", function)
    if not hasattr(inner, "_torchdynamo_orig_callable"):
        function = torch.compile(function, backend=backend)
    explanation = Explanation()
    listening.append(explanation)
    try:
        explanation.result = function(*args, **kwargs)
    finally:
        listening.remove(explanation)
    return explanation
