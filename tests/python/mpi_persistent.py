"""mpi_persistent.py FOLDER DEVICE TOKEN...: one rank of the PersistentKernel example, under mpirun.

It writes RANK.json: the logits after each token, a greedy reply, and what a wrong call raises."""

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

kernel = example.build(model, step.zero_(), tokens, caches, **world)
kernel()
found["reply"] = tokens[0].tolist()
step.fill_(rank)
try:
    kernel()
except fata.InvalidError as error:
    found["refusal"] = str(error)
Path(f"{rank}.json").write_text(json.dumps(found))
