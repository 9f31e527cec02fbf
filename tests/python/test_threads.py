"""Work for every thread of the CPU back end, the engine and the server. In a build with
ThreadSanitizer, a race makes the program's exit status 66."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from fata_cli import TINY_LLAMA, Fata, random_model
from fata_server import CHAT, COMPLETIONS, Server, response_of, wire
from program_cases import shrunken
from puppet import cue, write_puppet

SHAPE = TINY_LLAMA | {"num_hidden_layers": 2, "vocab_size": 256, "eos_token_id": None}
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}


@pytest.mark.parametrize(
    ("shape", "flags"),
    [({}, "--weights=int4"), ({}, "--weights=packed --no-megakernel"), (EXPERTS, "--speculate")],
    ids=["int4", "cut", "experts"],
)
def test_a_reply_repeats(build_dir, tmp_path, shape, flags):
    model = random_model(tmp_path, SHAPE | shape)
    words = "run", model, "--device=cpu", "--threads=3", "--json", "-n", 8, "-p", "ab" * 40
    first, second = (Fata(build_dir).json(*words, *flags.split())["tokens"] for _ in range(2))
    assert first == second and len(first) == 8


def test_a_search(build_dir, tmp_path):
    path = tmp_path / "program.fata"
    path.write_text(shrunken("rmsnorm_linear", rows=2, width=64, outputs=16))
    words = "optimize", path, "--device=cpu", "--threads=3"
    assert b"equal" in Fata(build_dir)(*words, env={"XDG_CACHE_HOME": str(tmp_path)}).stdout


def test_clients_that_sample_stream_and_leave(build_dir, tmp_path):
    model = random_model(tmp_path, SHAPE)
    flags = "--threads=3", "--kv-tokens=256", "--no-prefix-cache"
    with Server(build_dir, tmp_path, model, *flags) as server:

        def ask(number):
            request = {"prompt": "ab" * (1 + number % 3 * 12), "max_tokens": 6, "n": 2}
            request |= {"temperature": 1, "seed": number % 3, "logprobs": 2}
            with server.connect(wire(COMPLETIONS, {"prompt": "x", "stream": True})) as leaving:
                assert response_of(leaving).status == 200
            server.metrics()
            return [choice["text"] for choice in server.json(COMPLETIONS, request)["choices"]]

        with ThreadPoolExecutor(6) as clients:
            texts = list(clients.map(ask, range(12)))
        assert texts == texts[:3] * 4
        server.wait_until_idle()


def test_clients_that_share_a_template_and_a_tokenizer(build_dir, tmp_path):
    reply = '{"a": 1}'
    model = write_puppet(tmp_path, "{{ messages[0].content | upper }}", {"json": reply})
    request = {
        "messages": [{"role": "user", "content": "hello " * 20}],
        "chat_template_kwargs": {"cue": cue("json")},
        "response_format": {"type": "json_object"},
    }
    with Server(build_dir, tmp_path, model, "--threads=2") as server, ThreadPoolExecutor(6) as pool:
        for answer in pool.map(lambda _: server.json(CHAT, request), range(12)):
            assert json.loads(answer["choices"][0]["message"]["content"]) == json.loads(reply)
