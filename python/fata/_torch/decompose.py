"""Expands compound operators with PyTorch's decompositions. This is done for single nodes and not
for the whole graph, so that an operator that is left to PyTorch keeps its fused kernel."""

from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from fata._library import UnsupportedError
from fata._torch.sizes import Sizes, has_tensor, is_long, traced

COMPOUNDS = {
    *("native_layer_norm", "native_layer_norm_backward", "native_group_norm"),
    *("_fused_rms_norm", "_fused_rms_norm_backward", "linalg_vector_norm"),
    *("_log_softmax", "_log_softmax_backward_data", "_softmax_backward_data"),
    *("threshold_backward", "silu_backward", "sigmoid_backward", "tanh_backward"),
    *("leaky_relu", "leaky_relu_backward", "hardtanh", "hardtanh_backward", "glu", "glu_backward"),
    *("hardsigmoid", "hardswish", "threshold", "addcmul", "addcdiv", "lerp", "sgn"),
    *("hardsigmoid_backward", "hardswish_backward", "native_dropout_backward", "frac"),
    *("softplus", "softplus_backward", "elu", "elu_backward", "celu", "mish", "mish_backward"),
    *("log_sigmoid_forward", "log_sigmoid_backward", "logsumexp"),
    *("native_group_norm_backward", "native_batch_norm_backward", "_native_batch_norm_legit"),
    *("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training"),
    *("mse_loss", "mse_loss_backward", "nll_loss_forward", "nll_loss_backward"),
    *("nll_loss2d_forward", "nll_loss2d_backward", "binary_cross_entropy_with_logits"),
    *("binary_cross_entropy", "binary_cross_entropy_backward"),
    *("smooth_l1_loss", "smooth_l1_loss_backward", "huber_loss", "huber_loss_backward"),
}
TABLE = {
    op: function
    for op, function in decomposition_table.items()
    if isinstance(op, torch._ops.OpOverload) and op._schema.name.removeprefix("aten::") in COMPOUNDS
}


def decomposed(node: Node, sizes: Sizes) -> tuple[Graph, list[Node]]:
    """A graph of simpler operators, and the nodes that its placeholders stand for."""
    tensors = [source for source in node.all_input_nodes if has_tensor(source)]
    numbers = {n: sizes.number(traced(n)) for n in node.all_input_nodes if not has_tensor(n)}
    if None in numbers.values() or any(is_long(e) for n in tensors for e in sizes.dims(n)):
        raise UnsupportedError("an extent varies from call to call")

    def call(*examples: torch.Tensor) -> Any:
        known: dict[Node, Any] = numbers | dict(zip(tensors, examples, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
        result = TABLE[node.target](*args, **kwargs)  # type: ignore[index]
        # A named tuple would be traced as an operator.
        return tuple(result) if isinstance(result, tuple) else result

    examples = [torch.empty(sizes.dims(n), dtype=traced(n).dtype, device="meta") for n in tensors]
    try:
        with torch.no_grad():
            graph = make_fx(call, TABLE)(*examples).graph
    except (RuntimeError, KeyError, TypeError) as error:
        raise UnsupportedError(f"PyTorch could not spell it out: {error}") from None
    graph.eliminate_dead_code()
    return graph, tensors
