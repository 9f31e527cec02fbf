"""RMSNorm, then a linear layer, as one optimized kernel."""

import fata
import torch

graph = fata.new_kernel_graph()
X, W = graph.new_input((8, 512)), graph.new_input((768, 512))
graph.mark_output(graph.linear(graph.rms_norm(X, (512,)), W))
kernel = graph.superoptimize()

device = "cuda" if torch.cuda.is_available() else "cpu"
x, w = torch.randn(8, 512).half().to(device), torch.randn(768, 512).half().to(device)
(y,) = kernel(inputs=[x, w])
expected = torch.rms_norm(x.float(), (512,)) @ w.float().T
print(f"error {(y - expected).norm() / expected.norm():.1e}")
