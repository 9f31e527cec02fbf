"""What the tests of kernel graphs and block graphs share."""

import fata as mi
import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)


def declare(graph, tensors):
    return [graph.new_input(t.shape, dtype=getattr(mi, str(t.dtype)[6:])) for t in tensors]


def graph_of(function, *tensors):
    """The function takes the graph, and a tensor of the graph for each of these."""
    graph = mi.new_kernel_graph()
    graph.mark_output(function(graph, *declare(graph, tensors)))
    return graph
