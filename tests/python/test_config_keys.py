"""Keys of config.json that one family obeys and another ignores, against transformers."""

import json

import pytest
from libfata import UNSUPPORTED, Model
from model_cases import Case, Reference, some_tokens, write_checkpoint, write_json
from test_engine_inputs import refused
from test_families import CONFIG_CASES, TINY, phi3


def edit(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    write_json(folder, "config.json", config)
    return folder


def check(library, folder):
    tokens = some_tokens(99, 40)
    with Model(library, folder) as model:
        assert Reference(folder, tokens).accepts(model.logits(tokens))


def test_phi3_slides_in_every_layer(library, tmp_path):
    config = phi3(*TINY, sliding_window=4)
    types = ["full_attention"] * config["num_hidden_layers"]
    folder = write_checkpoint(tmp_path, Case(config))
    check(library, edit(folder, lambda config: config.update(layer_types=types)))


def test_gemmas_text_model_reads_only_its_own_keys(library, tmp_path):
    folder = write_checkpoint(tmp_path, CONFIG_CASES["gemma3-with-vision"])
    edit(folder, lambda config: config.update(rms_norm_eps=0.5, query_pre_attn_scalar=1))
    check(library, folder)
    edit(folder, lambda config: config["text_config"].update(is_causal=False))
    refused(UNSUPPORTED, "is_causal", Model, library, folder)


@pytest.mark.parametrize("name", ["model.safetensors", "tuned.safetensors"])
def test_the_file_that_a_config_names_is_not_passed_over(library, tmp_path, name):
    folder = write_checkpoint(tmp_path, Case(phi3(*TINY)))
    edit(folder, lambda config: config.update(transformers_weights=name))
    if (folder / name).exists():
        check(library, folder)
    else:
        refused(UNSUPPORTED, f'transformers_weights is "{name}"', Model, library, folder)
