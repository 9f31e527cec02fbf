"""A layer that no library has a kernel for, as one launch: differential attention behind a dynamic
tanh. The package must be installed, since torch.compile finds the back end by its entry point."""

import fata
import torch
from torch import Tensor, nn


class DifferentialAttention(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.slope = nn.Parameter(torch.tensor(0.5))
        self.share = nn.Parameter(torch.tensor(0.8))
        self.query = nn.Linear(heads * width, 2 * heads * width, bias=False)
        self.out = nn.Linear(heads * width, heads * width, bias=False)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each head has two queries, and subtracts what the second finds from the first's."""
        queries = self.query(torch.tanh(self.slope * x)).view(len(x), self.heads, 2, -1)
        found = (queries @ keys.mT * keys.shape[-1] ** -0.5).softmax(-1) @ values
        mixed: Tensor = self.out((found[:, :, 0] - self.share * found[:, :, 1]).flatten(1))
        return x + mixed


device = "cuda" if torch.cuda.is_available() else "cpu"
layer = DifferentialAttention(heads=8, width=64).to(device, torch.bfloat16).requires_grad_(False)
x = torch.randn(2, 512).to(device, torch.bfloat16)
keys, values = torch.randn(2, 2, 8, 100, 64).to(device, torch.bfloat16)

compiled = torch.compile(layer, backend="fata")
y, expected = compiled(x, keys, values), layer(x, keys, values)
print(fata.explain(compiled, x, keys, values))
print(f"error {(y - expected).norm() / expected.norm():.1e}")
