"""Weights that are overwritten under a model give its first replies or an error."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from fata_cli import TIMEOUT_S
from model_cases import Case, decoder, write_byte_tokenizer, write_checkpoint
from safetensors.torch import load_file, save_file
from test_lora import adapt_every_layer

SHAPE = decoder("llama", 64, 2, 1, 64, 263) | {"num_hidden_layers": 1, "initializer_range": 0.5}


@pytest.fixture
def files(tmp_path):
    """The model's weights and the adapter's. Beside each lies "other", with other values."""
    (tmp_path / "base").mkdir()
    base = write_checkpoint(tmp_path / "base", Case(SHAPE))
    write_byte_tokenizer(base, 5)
    adapter, _ = adapt_every_layer(base, tmp_path, 4, torch.bfloat16)
    paths = base / "model.safetensors", adapter / "adapter_model.safetensors"
    for path in paths:
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(tensors, path)
        save_file({name: -x.roll(1) for name, x in tensors.items()}, path.with_name("other"))
    return paths


RUNNING = """
import os, shutil, sys
from pathlib import Path
import fata

paths = [Path(word) for word in sys.argv[2:]]

def open_model():
    return fata.LLM(paths[0].parent, lora=paths[1].parent, device=sys.argv[1], kv_tokens=256)

def replies(llm):
    # A batch and a long prompt need graphs that the first reply did not.
    return [r.tokens for r in llm.generate(["a", "b" * 70], max_tokens=8)]

with open_model() as llm:
    expected = replies(llm)
with open_model() as copied_over, open_model() as cut:
    for path in paths:
        shutil.copyfile(path.with_name("other"), path)
    assert replies(copied_over) == expected
    with open_model() as llm:
        assert replies(llm) != expected
    for path in paths:
        os.truncate(path, 0)
    assert replies(cut) == expected
"""


def test_an_open_model_keeps_its_weights(files, device):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2] / "python")}
    command = [sys.executable, "-c", RUNNING, device, *files]
    subprocess.run(command, env=env, timeout=TIMEOUT_S, check=True)


@pytest.mark.parametrize(
    ("where", "change"),
    [
        ("cpu", "cp other {}"),
        ("cpu", "truncate -s 4096 {}"),
        ("cpu", "mv other {}"),
        ("cuda", "cp other {}"),
    ],
)
def test_a_change_at_any_point_of_loading(build_dir, emulate, files, tmp_path, where, change):
    words = ["run", files[0].parent, "--lora", files[1].parent, "--device", where, "--threads=1"]
    words += ["--kv-tokens=64", "--raw", "-p", "x", "-n", 4, "--json"]

    def run(**settings):
        return emulate(build_dir / "fata", *words, FATA_EMULATOR_SMS="1", **settings)

    expected = json.loads(run().stdout)["tokens"]
    folder = files[0].parent
    clean = shutil.copytree(folder, tmp_path / "clean")
    command = f"cd {shlex.quote(str(folder))} && {change.format(files[0].name)}"
    fault = {"LD_PRELOAD": str(build_dir / "libmeddler.so"), "FATA_MEDDLE_WITH": command}
    outcomes = []
    for read in count(step=4):
        result = run(FATA_MEDDLE_AT=str(read), **fault)
        if "[ran]" not in result.stderr:
            break
        if result.returncode:
            assert result.returncode == 1 and str(files[0]) in result.stderr, result.stderr
            outcomes.append("refused")
        else:
            outcomes.append(json.loads(result.stdout)["tokens"])
        shutil.copytree(clean, folder, dirs_exist_ok=True)
    # The first change comes before the file is opened, so it makes a whole other model.
    other = outcomes[0]
    assert other != expected
    assert outcomes == sorted(outcomes, key=[other, "refused", expected].index)
    assert expected in outcomes if change.startswith("mv") else "refused" in outcomes


def test_weights_that_are_converted_do_not_stay_on_the_host(tmp_path):
    """As on a GPU, where all are."""
    shape = decoder("llama", 512, 4, 4, 2048, 263) | {"num_hidden_layers": 4}
    folder = write_checkpoint(tmp_path, Case(shape, torch.float32))
    write_byte_tokenizer(folder, 5)
    script = """if True:
        import resource, sys, fata
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        before = resident()
        with fata.LLM(sys.argv[1], device="cpu", weights="int4", kv_tokens=64):
            print(resident() - before)
    """
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2] / "python")}
    grown = subprocess.check_output(
        [sys.executable, "-c", script, folder], env=env, timeout=TIMEOUT_S
    )
    assert int(grown) < (folder / "model.safetensors").stat().st_size / 2
