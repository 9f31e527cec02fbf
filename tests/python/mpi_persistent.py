"""mpi_persistent.py FOLDER DEVICE TOKEN...: one rank of the PersistentKernel example, under mpirun.

It writes RANK.json: the logits after each token, sums, a greedy reply, and a wrong call's error."""

import json
import os
import sys
from pathlib import Path

import fata
import torch
from transformers import AutoModelForCausalLM

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import persistent_qwen3 as example

folder, device, *given = sys.argv[1:]
rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
device = f"cuda:{rank % torch.cuda.device_count()}" if device == "cuda" else device
world = {"world_size": int(os.environ["OMPI_COMM_WORLD_SIZE"]), "mpi_rank": rank}
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
step = torch.zeros(1, dtype=torch.int32, device=device)
tokens = torch.tensor([list(map(int, given))], device=device)
logits = torch.empty(1, model.config.vocab_size, device=device)
found = {"logits": []}

kernel = fata.PersistentKernel(meta_tensors=[step, tokens], profiler_tensor=step, **world)
caches = example.new_caches(model, *tokens.shape)
example.add_decoder(kernel, model, caches, kernel.attach_input(logits))
for _ in given:
    kernel()
    found["logits"] += logits.tolist()
kernel.finalize()

# Only rank 0 passes one tensor twice.
kernel = fata.PersistentKernel(meta_tensors=[step.zero_(), tokens], **world)
shares = [kernel.attach_input(torch.full((1, 8), x, device=device)) for x in (1.0, 10.0, 100.0)]
sums = torch.empty(3, 1, 8, device=device)
for share, total in zip([0, 1, 1] if rank else [2, 2, 0], sums, strict=True):
    kernel.allreduce_layer(shares[share], kernel.new_tensor((2, 1, 8)), kernel.attach_input(total))
kernel()
found["sums"] = sums[:, 0, 0].tolist()

kernel = example.build(model, step.zero_(), tokens, caches, **world)
kernel()
found["reply"] = tokens[0].tolist()
step.fill_(rank)
try:
    kernel()
except fata.InvalidError as error:
    found["refusal"] = str(error)
Path(f"{rank}.json").write_text(json.dumps(found))
