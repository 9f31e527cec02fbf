"""Model folders as people really have them give the clean one's reply, and damaged ones a cause."""

import codecs
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from fata_cli import TIMEOUT_S, Fata, comma_locale
from model_cases import CHAOTIC, SMALL, write_byte_tokenizer, write_checkpoint
from safetensors.torch import load_file, save_file

CPU = ("--device", "cpu", "--threads", 1)
PROMPT = "Héllo,\nhow are you?\n".encode()
WEIGHTS = "model.safetensors"
TEXTS = {
    "config.json": json.dumps(SMALL | {"rope_theta": 500.5, "rms_norm_eps": 0.25}, indent=2),
    "generation_config.json": json.dumps({"repetition_penalty": 1.5}, indent=2),
    "chat_template.jinja": "{% for m in messages %}\né {{ 0.5 * 3 }}\n{{ m.content }}{% endfor %}",
    "special_tokens_map.json": '{\n"eos_token": "<end>"\n}',
}
TEXT_FILES = [*TEXTS, "tokenizer.json", "tokenizer_config.json"]


@pytest.fixture(scope="module")
def fata(build_dir):
    return Fata(build_dir)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("clean"), CHAOTIC)
    write_byte_tokenizer(folder, 5)
    for name, text in TEXTS.items():
        (folder / name).write_bytes(text.encode())
    return folder


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "mon modèle 模型")


def reply(fata, folder, prompt=PROMPT, **options):
    result = fata.json("run", folder, *CPU, "-n", 12, "--json", input=prompt, **options)
    return result["prompt_tokens"], result["tokens"]


def refusal(fata, folder):
    result = fata("run", folder, *CPU, "-n", 1, input=PROMPT, status=1)
    assert not result.stdout
    return result.stderr


@pytest.fixture(scope="module")
def expected(fata, clean):
    return reply(fata, clean)


def as_on_windows(data):
    return codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n")


def test_marks_and_line_endings_change_nothing(fata, folder, expected):
    for name in TEXT_FILES:
        (folder / name).write_bytes(as_on_windows((folder / name).read_bytes()))
    assert reply(fata, folder, as_on_windows(PROMPT)) == expected


def test_nor_do_they_change_a_perplexity(fata, clean, tmp_path):
    def measure(data):
        (tmp_path / "à lire").write_bytes(data)
        return fata.json("perplexity", clean, tmp_path / "à lire", *CPU, "--json")

    assert measure(as_on_windows(PROMPT)) == measure(PROMPT)


def test_ids_and_sizes_may_be_written_as_reals(fata, folder):
    generation = json.loads(TEXTS["generation_config.json"])
    (folder / "generation_config.json").write_text(json.dumps(generation | {"eos_token_id": [262]}))
    expected = reply(fata, folder)
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    assert reply(fata, folder) == expected


def test_a_snapshot_of_links_in_a_linked_cache(fata, folder, expected, tmp_path):
    repository = tmp_path / "other disk" / "models--org--name"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    for file in folder.rename(repository / "blobs").iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    (tmp_path / "cache").symlink_to(repository.parent)
    env = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    assert reply(fata, "org/name", env=env) == expected
    assert reply(fata, f"{snapshot}/") == expected


def test_a_path_that_is_not_utf8(fata, folder, expected):
    assert reply(fata, folder.rename(folder.with_name(os.fsdecode(b"caf\xe9")))) == expected


@pytest.mark.parametrize("home", ["", "gone/home", "file"])
def test_no_home_is_needed(fata, clean, expected, tmp_path, home):
    """Root writes to a read-only folder, but no one writes under a file."""
    (tmp_path / "file").touch()
    env = {"HOME": home and str(tmp_path / home), "XDG_CACHE_HOME": "", "HF_HOME": ""}
    assert reply(fata, clean, env=env) == expected


IN_LOCALE = """
import json, locale, sys
import fata
locale.setlocale(locale.LC_ALL, "")
assert locale.localeconv()["decimal_point"] == ","
with fata.LLM(sys.argv[1], device="cpu", threads=1) as llm:
    reply = llm.chat([{"role": "user", "content": sys.stdin.buffer.read().decode()}], max_tokens=12)
    print(json.dumps([reply.prompt_tokens, reply.tokens]))
"""


def test_the_callers_locale_changes_nothing(fata, clean, expected, tmp_path):
    env = comma_locale(tmp_path)
    assert reply(fata, clean, env=env) == expected
    env |= {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output(
        [sys.executable, "-c", IN_LOCALE, clean],
        input=PROMPT[:-1],
        env=os.environ | env,
        timeout=TIMEOUT_S,
    )
    assert tuple(json.loads(output)) == expected


DAMAGES = {
    "is a Git LFS pointer": lambda _: b"version https://git-lfs.github.com/spec/v1\nsize 1\n",
    "is a web page": lambda _: b"<!DOCTYPE html><title>Sign in</title>",
    "is UTF-16": lambda data: data.decode().encode("utf-16"),
    "unfinished download": lambda data: bytes(len(data)),
    ": line |: invalid JSON at line": lambda data: data[:-3],
}


@pytest.mark.parametrize("name", TEXT_FILES)
def test_a_damaged_file_is_named_even_if_it_is_optional(fata, folder, name):
    path = folder / name
    data = path.read_bytes()
    for cause, damage in DAMAGES.items():
        path.write_bytes(damage(data))
        message = refusal(fata, folder)
        assert message.count(str(path)) == 1, message
        assert any(words in message for words in cause.split("|")), message
    os.truncate(path, 300 << 20)
    assert f"{path} has 314572800 bytes; the limit is" in refusal(fata, folder)
    path.unlink()
    path.symlink_to("../../blobs/gone")
    assert f"{path}: it is a broken link" in refusal(fata, folder)
    path.unlink()
    os.mkfifo(path)
    assert f"{path} is not a regular file" in refusal(fata, folder)


def test_endless_input_is_cut_short(fata, clean):
    message = fata("perplexity", clean, "/dev/zero", status=1).stderr
    assert "/dev/zero is longer than the limit of 256 MiB" in message


def test_a_token_past_the_models_vocabulary(fata, folder):
    added = {"added_tokens_decoder": {str(256 + i): {"content": f"<{i}>"} for i in range(20)}}
    (folder / "tokenizer_config.json").write_text(json.dumps(added))
    message = fata("run", folder, *CPU, "--raw", "-p", "a<19>", status=1).stderr
    assert "token 1 is 275, but the vocabulary has ids 0 to 262" in message


def add_tensors(folder, tensors):
    own = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file(own | tensors, folder / WEIGHTS)


def test_a_config_with_too_few_layers(fata, folder):
    (folder / "config.json").write_text(json.dumps(SMALL | {"num_hidden_layers": 1}))
    message = refusal(fata, folder)
    assert f"{folder / WEIGHTS}: tensor model.layers.1.input_layernorm.weight has no" in message


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.0.mlp.up_proj.lora_A.default.weight",
        "lm_head.bias",
    ],
)
def test_a_weight_that_the_config_has_no_place_for(fata, folder, name):
    add_tensors(folder, {name: torch.ones(60)})
    assert f"{WEIGHTS}: tensor {name} has no place in this llama model" in refusal(fata, folder)


def test_spare_tensors_that_change_no_answer(fata, folder, expected):
    spare = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(10),
        "model.layers.0.self_attn.q_proj.input_scale": torch.ones(()),
        "model.layers.0.self_attn.q_proj.bias": torch.zeros(60),
        "model.layers.0.attn.bias": torch.ones(1, 1, 4, 4),
        "v_head.summary.weight": torch.ones(1, 60),
    }
    add_tensors(folder, spare)
    assert reply(fata, folder) == expected
