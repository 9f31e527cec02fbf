"""RMSNorm and a product, written by hand as a block graph and proved equal to the plain form."""

import fata
import torch

plain = fata.new_kernel_graph()
X, W = plain.new_input((8, 512)), plain.new_input((512, 768))
plain.mark_output(plain.rms_norm(X, (512,)) @ W)

fused = fata.new_kernel_graph()
X, W = fused.new_input((8, 512)), fused.new_input((512, 768))
# Each of 12 blocks takes 64 columns of W, and walks the inner dimension in 8 steps.
block = fata.new_threadblock_graph((12, 1, 1), (128, 1, 1), forloop_range=8, reduction_dimx=64)
x_tile = block.new_input(X, input_map=(-1, -1, -1), forloop_dim=1)
w_tile = block.new_input(W, input_map=(1, -1, -1), forloop_dim=0)
# Dividing last lets the norm and the product share one pass over X.
product = block.forloop_accum(block.matmul(x_tile, w_tile))
norm = block.forloop_accum(x_tile, "rms")
block.new_output(block.div(product, norm), output_map=(1, -1, -1))
(Y,) = fused.customized([X, W], block)
fused.mark_output(Y)

print(fata.equivalent(plain, fused).verdict)

device = "cuda" if torch.cuda.is_available() else "cpu"
x, w = torch.randn(8, 512).half().to(device), torch.randn(512, 768).half().to(device)
(y,) = fused(inputs=[x, w])
expected = torch.rms_norm(x.float(), (512,)) @ w.float()
print(f"error {(y - expected).norm() / expected.norm():.1e}")
