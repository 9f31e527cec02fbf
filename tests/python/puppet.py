"""A model that recites scripts, for replies that small real ones never give.

Its layers do nothing, so each token alone decides the next. A script's cue is an added token, and
each of its pieces is a token of its own, whose number the decoder drops, as it does a cue. An added
token stands in a script as token(TEXT); what follows it must be the same wherever it does."""

import json
import re
from itertools import count, cycle, pairwise

import numpy as np
from safetensors.numpy import save_file

WIDTH = 128
END = "<|end|>"
MARKERS = {"<think>": False, "</think>": False}


def byte_letters():
    """The characters that a byte-level tokenizer spells bytes with."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = count(256)
    return [chr(byte if byte in visible else next(others)) for byte in range(256)]


def cut(data, sizes):
    while data:
        size = next(sizes)
        yield data[:size]
        data = data[size:]


def cue(name):
    return f"<|{name}|>"


def token(text):
    return f"⟦{text}⟧"


def write_puppet(folder, template, scripts, added=MARKERS):
    """The variable `cue` of a chat chooses the script. Each has a twin, NAME-bytes, that is cut
    after every byte. `added` says of each added token whether it is special."""
    letters = byte_letters()
    vocab = {letter: byte for byte, letter in enumerate(letters)}
    added, chains = {END: True} | added, []
    vocab |= {text: len(vocab) + i for i, text in enumerate(added)}
    for name, script in scripts.items():
        for suffix, sizes in ("", [3, 7, 2, 11, 1, 5]), ("-bytes", [1]):
            added[cue(name + suffix)] = False
            chains.append([vocab.setdefault(cue(name + suffix), len(vocab))])
            for index, part in enumerate(re.split(token("(.*?)"), script)):
                for piece in [part] if index % 2 else cut(part.encode(), cycle(sizes)):
                    if isinstance(piece, bytes):
                        piece = "".join(letters[byte] for byte in piece) + f"~{len(vocab)}~"
                    chains[-1].append(vocab.setdefault(piece, len(vocab)))

    draw = np.random.default_rng(0)
    codes = draw.choice(np.float32([-1, 1]), (len(vocab), WIDTH))
    head = np.zeros_like(codes)
    # Any token that is in no script, or that ends one, leads to the end.
    stepping = [step for chain in chains for step in chain[:-1]]
    codes[np.setdiff1d(np.arange(len(vocab)), stepping)] = head[vocab[END]] = codes[0]
    for step, following in {pair for chain in chains for pair in pairwise(chain)}:
        head[following] += codes[step]
    weights = {"model.embed_tokens.weight": codes, "lm_head.weight": head}
    layer = "model.layers.0."
    for name in "model.norm", layer + "input_layernorm", layer + "post_attention_layernorm":
        weights[f"{name}.weight"] = np.ones(WIDTH, np.float32)
    for name in "self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up":
        weights[f"{layer}{name}_proj.weight"] = np.zeros((16, WIDTH), np.float32)
    for name in "self_attn.o", "mlp.down":
        weights[f"{layer}{name}_proj.weight"] = np.zeros((WIDTH, 16), np.float32)
    save_file(weights, folder / "model.safetensors")

    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    unnumber = {"type": "Replace", "pattern": {"Regex": r"(~\d+~|<\|.+\|>)$"}, "content": ""}
    files = {
        "config.json": {
            "model_type": "llama",
            "hidden_size": WIDTH,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "head_dim": 16,
            "vocab_size": len(vocab),
            "max_position_embeddings": 4096,
            "eos_token_id": vocab[END],
        },
        "tokenizer.json": {
            "added_tokens": [
                {"id": vocab[text], "content": text, "special": special}
                for text, special in added.items()
            ],
            "pre_tokenizer": byte_level,
            "decoder": {"type": "Sequence", "decoders": [unnumber, byte_level]},
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        },
        "tokenizer_config.json": {"bos_token": END, "chat_template": template + "{{- cue }}"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
