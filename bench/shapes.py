"""The configs of Fata's `random:` shapes, read from its own table so that they cannot differ."""

import json
import re
from pathlib import Path
from typing import Any

TABLE = Path(__file__).resolve().parents[1] / "src/model/random_shapes.c"
COLUMNS = (
    "model_type",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "intermediate_size",
    "vocab_size",
    "max_position_embeddings",
    "tie_word_embeddings",
    "rope_theta",
    "rms_norm_eps",
)


def read_config(shape: str) -> dict[str, Any]:
    """Of a shape or a config.json. It lacks what the table's macros add: RoPE scaling, a window."""
    row = re.search(rf'\{{"{re.escape(shape)}",(.*?)\}},\n', TABLE.read_text(), re.DOTALL)
    if not row:
        if not Path(shape).is_file():
            raise ValueError(f"{shape} is neither a config file nor a shape of {TABLE}")
        return dict(json.loads(Path(shape).read_text()))
    # Without its macro, a row is JSON.
    *values, more = json.loads("[" + re.sub(r"\w+\(\w+\)$", '""', row[1]) + "]")
    config: dict[str, Any] = dict(zip(COLUMNS, values, strict=True))
    config["rms_norm_eps"] = float(config["rms_norm_eps"])
    return config | dict(json.loads(f'{{"eos_token_id": null{more}}}'))
