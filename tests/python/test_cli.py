"""The command line, the example and the installed library, on the CPU."""

import json
import os
import re
import subprocess
import termios
import tty
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from fata_cli import TINY_LLAMA, Fata, Terminal, random_model
from hub_models import SMOLLM2
from mock_hub import REPO, MockHub
from puppet import cue, token, write_puppet

QUESTION = "What is the capital of France?"
CPU = ("--device", "cpu", "--threads", 1)
UP, LEFT, CTRL_A, CTRL_C, CTRL_D, BACKSPACE = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04", "\x7f"
COMMANDS = [
    "run",
    "serve",
    "tokenize",
    "logits",
    "compile",
    "bench",
    "perplexity",
    "optimize",
    "verify",
    "pull",
    "doctor",
]


@pytest.fixture(scope="module")
def fata(build_dir):
    return Fata(build_dir)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("tiny"), TINY_LLAMA)


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smollm2)


def chat_ids(tokenizer, *turns):
    messages = [{"role": role, "content": text} for role, text in turns]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def output_of(*command, **options):
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_version_and_help(fata):
    version = re.search(r'FATA_VERSION "(.*)"', (ROOT / "include/fata.h").read_text())[1]
    assert fata("--version").stdout.decode() == f"fata {version}\n"
    usage = fata("--help").stdout.decode()
    assert re.findall(r"^  (\w+) ", usage, re.M) == COMMANDS
    assert fata(status=2).stderr == usage


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_documented(fata, command):
    text = fata(command, "--help").stdout.decode()
    assert text.startswith(f"Usage: fata {command}")
    assert max(map(len, text.splitlines())) <= 80
    pages = ["cli.md", "server.md"] if command == "serve" else ["cli.md"]
    page = "".join((ROOT / "docs" / name).read_text() for name in pages)
    assert [flag for flag in re.findall(r"--[a-z-]+", text) if flag not in page] == []


USAGE_ERRORS = {
    "walk": "unknown command 'walk'",
    "serve m --api-key=": "--api-key is empty",
    "verify a": "verify needs a SECOND_PROGRAM",
    "perplexity m": "perplexity needs a FILE",
    "perplexity m f --context 1": "--context is '1'; expected a whole number from 2 to",
    "perplexity m f --seed 1": "perplexity has no flag '--seed'",
    "run": "run needs a MODEL",
    "run m hello world": "unexpected argument 'world'",
    "run m hello -p world": "unexpected argument 'hello' beside --prompt",
    "doctor m": "unexpected argument 'm'",
    "run m --top-a=3": "run has no flag '--top-a'",
    "run m -x": "run has no flag '-x'",
    "run m -": "run has no flag '-'",
    "compile m --device cpu": "compile has no flag '--device'",
    "run m -p": "-p needs a value",
    "run m --raw=1": "--raw takes no value",
    "run m -n 0": "--max-tokens is '0'; expected a whole number from 1 to",
    "run m -n -3": "--max-tokens is '-3'",
    "run m -n 12x": "--max-tokens is '12x'",
    "run m -n 99999999999999999999": "--max-tokens is '99999999999999999999'",
    "run m --threads=": "--threads is ''",
    "run m --temperature -1": "--temperature is '-1'; expected a number from 0 to 100",
    "run m --temperature nan": "--temperature is 'nan'",
    "run m --top-k 1.5": "--top-k is '1.5'; expected a whole number",
    "bench m --top-p 0": "--top-p is '0'; expected a number above 0, up to 1",
    "run m --min-p 1.1": "--min-p is '1.1'",
    "run m --repetition-penalty inf": "--repetition-penalty is 'inf'",
    "run m --presence-penalty=": "--presence-penalty is ''",
    "run m --logit-bias 5": "--logit-bias is '5'; expected a token id and a number",
    "run m --logit-bias 5=1 --logit-bias 6=inf": "--logit-bias is '6=inf'",
    "run m --seed -1": "--seed is '-1'",
    "run m --seed 18446744073709551616": "--seed is '18446744073709551616'",
    "run m --stop=": "--stop is empty",
    "run m --logprobs 0": "--logprobs needs --json",
    "run m --json --logprobs 21": "--logprobs is '21'; expected a whole number from 0 to 20",
    "run m --temperature warm": "--temperature is 'warm'; expected a number",
    "bench m --tp 9": "--tp is '9'; expected",
    "run m --raw --system s": "--system needs the chat template",
    "bench m --batch 257": "--batch is '257'; expected a whole number from 1 to 256",
    "logits m -o f": "logits needs --tokens",
    "logits m --tokens 1": "logits needs -o",
    "logits m -o f --tokens 1,2,": "--tokens is '1,2,'",
    "logits m -o f --tokens 1,-2": "--tokens is '1,-2'",
    "logits m -o f --tokens 1.5": "--tokens is '1.5'",
}


@pytest.mark.parametrize(("line", "message"), USAGE_ERRORS.items())
def test_usage_errors(fata, line, message):
    result = fata(*line.split(), status=2)
    assert result.stderr.startswith(f"fata: {message}")
    assert result.stdout == b""


FAILURES = {
    "run random:no-such-shape -p a": "no-such-shape",
    "run MODEL -p a --device tpu": "tpu",
    "run MODEL -p a --device cuda:99": "fata: ",
    "run MODEL -p a --system s": "--system needs a chat template",
    f"run MODEL --device cpu --kv-tokens 64 -p {'a' * 999}": "999",
    "logits MODEL --device cpu --tokens 1,300 -o /dev/null": "300",
    "run MODEL --device cpu -p a --logit-bias 300=1": "--logit-bias names token 300",
    "perplexity MODEL no/such/file": "cannot read no/such/file: No such file",
    "perplexity MODEL /dev/null": "/dev/null is too short",
    "compile MODEL --emit fortran": "fortran",
    "compile MODEL --arch sm_35": "sm_35",
    "compile MODEL --emit graph -o no/such/folder": "cannot write no/such/folder: No such file",
    "compile MODEL --emit graph -o /dev/full": "cannot write /dev/full: No space left",
    "logits MODEL --device cpu --tokens 1 -o /dev/full": "cannot write /dev/full: No space left",
}


@pytest.mark.parametrize("line", FAILURES, ids=lambda line: line[:60])
def test_failures(fata, tiny, line):
    result = fata(*[tiny if word == "MODEL" else word for word in line.split()], status=1)
    assert FAILURES[line] in result.stderr
    assert result.stdout == b""


def test_a_full_stdout_is_noticed_once(fata, tiny):
    run = ["run", tiny, *CPU, "--raw", "-p", "a", "--ignore-eos"]
    for words in [["doctor"], ["compile", tiny, "--emit", "graph"], run, [*run, "-n", 3, "--json"]]:
        with open("/dev/full", "wb") as full:
            result = fata(*words, stdout=full, status=1)
        assert result.stderr == "fata: cannot write to stdout: No space left on device\n"


def test_run_streams_what_json_reports(fata, tiny):
    flags = [tiny, *CPU, "-n", 40, "--ignore-eos", "--temperature=0.0", "--weights", "stored"]
    streamed = fata("run", *flags, "-p", "héllo")
    assert "has no chat template" in streamed.stderr
    assert re.search(r"6 prompt tokens in \d+ ms, 40 reply tokens at .* tokens/s", streamed.stderr)

    reply = fata.json("run", *flags, "--json", input="héllo\n".encode())
    assert streamed.stdout.decode() == reply["text"] + "\n"
    assert reply["prompt_tokens"] == list("héllo".encode())
    assert (len(reply["tokens"]), reply["finish_reason"]) == (40, "length")
    timings = reply["timings"]
    assert timings["tokens_per_s"] == pytest.approx(39_000 / timings["decode_ms"], rel=0.02)

    staged = fata.json("run", *flags, "--json", "--no-megakernel", "-p", "héllo")
    assert staged["tokens"] == reply["tokens"]


def test_run_says_when_the_context_is_full(fata, tiny):
    result = fata("run", tiny, *CPU, "--kv-tokens", 64, "--ignore-eos", "-p", "a")
    assert re.search(r"the context of \d+ tokens is full", result.stderr)


def test_max_context_limits_a_request(fata, tiny):
    result = fata("run", tiny, *CPU, "--max-context", 24, "--ignore-eos", "-p", "a", "--json")
    assert len(json.loads(result.stdout)["tokens"]) == 23
    assert "the context of 24 tokens is full" in result.stderr


def test_control_characters_are_escaped_on_a_terminal_and_in_messages(fata, tmp_path):
    text = "\x1b]0;a\x07\x9b2J\u202e\u2066\x7f\rb\té 👩\u200d🔬"
    shown = "\\u001b]0;a\\u0007\\u009b2J\\u202e\\u2066\\u007f\\u000db\té 👩\u200d🔬"
    words = "run", write_puppet(tmp_path, "", {"a": text}), *CPU, "--raw", "-p", cue("a-bytes")
    assert fata(*words).stdout.decode() == text + "\n"
    with Terminal(fata.command(*words), stdout=None) as terminal:
        assert terminal.read_until("\n") == shown + "\r\n"
    with Terminal(fata.command(*words, "--json"), stdout=None) as terminal:
        line = terminal.read_until("\n").strip()
    assert json.loads(line)["text"] == text and line.replace("\u200d", "").isprintable()
    assert f"unknown command '{shown}'" in fata(text, status=2).stderr
    assert "'\\x9b'" in fata(os.fsdecode(b"\x9b"), status=2).stderr


def test_falling_back_to_the_cpu_gives_the_reason(fata, tiny):
    words = ["run", tiny, "--raw", "-p", "a", "-n", 1]
    assert "running on the CPU: " in fata(*words, env={"CUDA_VISIBLE_DEVICES": ""}).stderr
    assert "fata: " not in fata(*words, *CPU).stderr


def test_run_follows_the_template(fata, smollm2, tokenizer):
    system = 'Be "brief".\n\tNo \\ or \x01, ça va?'
    reply = fata.json("run", SMOLLM2, *CPU, "--system", system, "-p", QUESTION, "--json", "-n", 99)
    assert reply["prompt_tokens"] == chat_ids(tokenizer, ("system", system), ("user", QUESTION))
    assert reply["text"] == tokenizer.decode(reply["tokens"], skip_special_tokens=True)
    assert "Paris" in reply["text"]
    assert (reply["finish_reason"], reply["tokens"][-1]) == ("stop", tokenizer.eos_token_id)


def test_raw_skips_the_template(fata, smollm2, tokenizer):
    reply = fata.json("run", smollm2, *CPU, "--raw", "-p", QUESTION, "--json", "-n", 1)
    assert reply["prompt_tokens"] == tokenizer(QUESTION).input_ids


def test_chat_keeps_its_history(fata, smollm2, tokenizer):
    command = fata.command("run", smollm2, *CPU, "--json", "-n", 4, "--kv-tokens", 128)
    with Terminal(command) as terminal:
        terminal.read_until("> ")
        for line in ["Hello", "", "too long " * 200, QUESTION]:
            terminal.type(line + "\n")
            shown = terminal.read_until("\n> ")
            assert ("fata: " in shown) == line.startswith("too long")
        terminal.type(CTRL_D)
        first, second = map(json.loads, terminal.process.stdout)
    turns = [("user", "Hello"), ("assistant", first["text"]), ("user", QUESTION)]
    assert second["prompt_tokens"] == chat_ids(tokenizer, *turns)


def test_chat_edits_lines(fata, tiny):
    lines = {
        f"grüß{BACKSPACE}n 東京{LEFT}-{CTRL_A}😀": "😀grün 東-京",
        f"forget{LEFT}{CTRL_C}{CTRL_C}a\tb": "a\tb",
        f"{UP}{UP}!": "😀grün 東-京!",
    }
    command = fata.command("run", tiny, *CPU, "--json", "-n", 1)
    with Terminal(command, env={"LC_ALL": "C"}) as terminal:
        for keys in lines:
            terminal.read_until("\n> ")
            terminal.type(keys + "\r")
        terminal.read_until("\n> ")
        terminal.type(CTRL_D)
        replies = map(json.loads, terminal.process.stdout)
        assert [bytes(reply["prompt_tokens"]).decode() for reply in replies] == [*lines.values()]
        assert terminal.process.wait() == 0
        assert termios.tcgetattr(terminal.fd)[tty.LFLAG] & termios.ICANON


def bracketed(text):
    return f"\x1b[200~{text}\x1b[201~"


def test_a_paste_is_one_message(fata, tiny):
    long = "\n".join(f"line {i} of the pasted file" for i in range(200))
    pastes = {
        ("Mend: ", bracketed("a\r\r\tb\r\n/bye\nü"), "!\r"): "Mend: a\n\n\tb\n/bye\nü!",
        (bracketed("\x1b[20 \x1b") + "\r",): "\x1b[20 \x1b",
        (bracketed(long) + "\r",): long,
        ("one\r\n\r\n\ttwo\r\n",): "one\n\n\ttwo",
        ("one\rtwo", " more\r"): "one\ntwo more",
        (UP + "\r",): "one\ntwo more",
    }
    with Terminal(fata.command("run", tiny, *CPU, "--json", "-n", 1)) as terminal:
        assert "\x1b[?2004h" in terminal.read_until("/help")
        for keys, message in pastes.items():
            terminal.read_until("\n> ")
            for each in keys:
                terminal.type(each)
            if message == long:
                terminal.read_until(" reply tokens")
            reply = json.loads(terminal.process.stdout.readline())
            assert bytes(reply["prompt_tokens"]).decode() == message
        terminal.read_until("\n> ")
        terminal.type("last\r" + CTRL_D)
        assert terminal.read_until().endswith("\x1b[?2004l")
        assert bytes(json.load(terminal.process.stdout)["prompt_tokens"]) == b"last"


def test_reasoning_between_special_tokens_is_marked_and_not_remembered(fata, tmp_path):
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}" + cue("a")
    tags = {"<|channel>": True, "<channel|>": True}
    script = f"{token('<|channel>')}thought\nHm{token('<channel|>')}Seven."
    folder = write_puppet(tmp_path, template, {"a": script}, tags)
    assert fata("run", folder, "Hi", *CPU).stdout == b"<think>\nHm\n</think>\n\nSeven.\n"
    with Terminal(fata.command("run", folder, *CPU, "--json")) as terminal:
        for _ in range(2):
            terminal.read_until("\n> ")
            terminal.type("Hi\r")
            reply = json.loads(terminal.process.stdout.readline())
    assert bytes(reply["prompt_tokens"][:-1]) == b"[Hi][Seven.][Hi]"


def test_the_chats_commands(fata, tmp_path):
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    folder = write_puppet(tmp_path, template, {})
    with Terminal(fata.command("run", folder, *CPU, "--json", "--system", "S")) as terminal:
        terminal.read_until("\n> ")
        for line in "a", "/help", "/etc", "/clear ", "b":
            terminal.type(line + "\r")
            assert ("/bye" in terminal.read_until("\n> ")) == (line == "/help")
        terminal.type("/bye\r")
        prompts = [bytes(json.loads(line)["prompt_tokens"]) for line in terminal.process.stdout]
        assert terminal.process.wait() == 0
    assert prompts == [b"[S][a]", b"[S][a][][/etc]", b"[S][b]"]


def test_the_prompt_may_follow_the_model(fata, tiny):
    def prompt(*words, **options):
        reply = fata.json("run", tiny, *words, *CPU, "--json", "-n", 1, **options)
        return bytes(reply["prompt_tokens"])

    assert prompt("Why?") == prompt("-p", "Why?", input=b"unread") == b"Why?"
    assert prompt("Why?", input=b"A text.\r\n") == b"A text.\n\nWhy?"
    with Terminal(fata.command("run", tiny, "Why?", *CPU, "--json", "-n", 1)) as terminal:
        assert bytes(json.load(terminal.process.stdout)["prompt_tokens"]) == b"Why?"


def test_ctrl_c_ends_only_the_reply(fata, smollm2):
    command = fata.command("run", smollm2, *CPU, "--raw", "--ignore-eos")
    with Terminal(command, stdout=None) as terminal:
        for _ in range(2):
            terminal.read_until("\n> ")
            terminal.type("one two three\n")
            terminal.read_until("four")
            terminal.type(CTRL_C)
            assert "is full" not in terminal.read_until(" reply tokens")
        terminal.read_until("\n> ")
        terminal.type(CTRL_D)
        terminal.read_until()
        assert terminal.process.wait() == 0


@pytest.mark.parametrize("text", ["", "Hello, wörld 😀\n\n  x\0y<|im_end|>\n", "long " * 9999])
def test_tokenize(fata, smollm2, tokenizer, text):
    assert fata.json("tokenize", smollm2, input=text.encode()) == tokenizer(text).input_ids


def test_logits_agree_with_run(fata, tiny, tmp_path):
    reply = fata.json("run", tiny, *CPU, "-p", "a", "-n", 9, "--ignore-eos", "--json")
    tokens = ",".join(map(str, reply["prompt_tokens"] + reply["tokens"][:-1]))
    assert fata("logits", tiny, *CPU, "--tokens", tokens, "-o", tmp_path / "l.npy").stdout == b""
    logits = np.load(tmp_path / "l.npy")
    assert (logits.dtype, logits.shape) == (np.float32, (9, TINY_LLAMA["vocab_size"]))
    assert logits.argmax(axis=1).tolist() == reply["tokens"]


@pytest.mark.parametrize("level", ["graph", "mugraph", "dot", "plan", "cuda"])
def test_compile(fata, tiny, tmp_path, level):
    text = fata("compile", tiny, "--emit", level).stdout
    assert {"dot": b"digraph", "cuda": b"__global__"}.get(level, b"layers.2") in text
    assert fata("compile", tiny, "--emit", level, "-o", tmp_path / "out").stdout == b""
    assert (tmp_path / "out").read_bytes() == text
    assert fata("compile", tiny, "--emit", level, "--rows", 4).stdout != text


def test_a_cubin_is_kept_off_the_terminal(fata, tiny):
    with Terminal(fata.command("compile", tiny, "--emit", "cubin"), stdout=None) as terminal:
        assert "give -o FILE" in terminal.read_until()
        assert terminal.process.wait() == 2


def test_bench(fata, tiny):
    report = fata.json("bench", tiny, *CPU, "--batch", 3, "--context", 100, "--json")
    assert list(report) == [
        *["device", "batch", "context", "ms_per_token", "bytes_per_token", "read_gb_per_s"],
        *["bandwidth_share", "first_token_ms", "weight_format", "weight_bytes", "kv_bytes"],
    ]
    assert report.pop("device") and (report["batch"], report["context"]) == (3, 100)
    assert report.pop("weight_format") == "stored"
    assert min(report.values()) > 0
    gb_per_s = report["bytes_per_token"] / report["ms_per_token"] / 1e6
    assert report["bandwidth_share"] == pytest.approx(gb_per_s / report["read_gb_per_s"], rel=1e-3)

    assert (
        fata.json("bench", tiny, *CPU, "--prompt", 0, "--top-p", 0.9, "--json")["first_token_ms"]
        is None
    )
    text = fata("bench", tiny, *CPU, "--context", 64, "--prompt", 500).stdout.decode()
    assert "ms a token" in text and "after a prompt of 500" in text


def test_bench_counts_no_key_outside_a_window(fata, tmp_path):
    def step_bytes(window):
        config = {**TINY_LLAMA, "model_type": "mistral", "sliding_window": window}
        model = random_model(tmp_path / str(window), config)
        report = fata.json("bench", model, *CPU, "--context", 200, "--prompt", 0, "--json")
        return report["bytes_per_token"]

    # Three layers, keys and values, two heads of 16 in bf16.
    assert step_bytes(4096) - step_bytes(16) == (200 - 16) * 3 * 2 * 32 * 2


def check_track(slices):
    """Tasks follow one another, and each is filled by its phases. Returns when the last ends."""
    task_end = phase_end = 0
    for event in slices:
        begin, duration = round(event["ts"] * 1000), round(event["dur"] * 1000)
        if event["cat"] == "task":
            assert begin >= task_end == phase_end
            task_end, phase_end = begin + duration, begin
        else:
            assert event["name"] in ("wait", "load", "compute") and begin == phase_end
            phase_end += duration
    assert phase_end == task_end
    return task_end / 1000


@pytest.mark.parametrize(
    "line", ["run -p a -n 3", "logits --tokens 1,2 -o /dev/null", "bench --context 64 --prompt 0"]
)
def test_profile(fata, tiny, tmp_path, line):
    trace = tmp_path / "trace.json"
    result = fata(*line.split(), tiny, "--device", "cpu", "--threads", 2, "--profile", trace)
    names, tracks = {}, defaultdict(list)
    for event in json.loads(trace.read_text())["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["tid"]].append(event)
        elif event["name"] == "thread_name":
            names[event["tid"]] = event["args"]["name"]
    assert [names[tid] for tid in tracks] == ["worker 0", "worker 1"]
    assert min(track[0]["ts"] for track in tracks.values()) == 0
    step_us = max(map(check_track, tracks.values()))
    tasks = [event for track in tracks.values() for event in track if event["cat"] == "task"]
    assert any(event["name"].startswith("layers.2.") for event in tasks)

    *rows, total = map(str.split, result.stderr.split("compute µs\n")[1].splitlines())
    assert any(re.fullmatch(r"layers\.\*\.q\+k\+v", row[0]) for row in rows)
    assert all(len(row) == 8 for row in rows) and total[0] == "total"
    stages = len({event["args"]["stage"] for event in tasks})
    for column, expected in [(1, stages), (3, step_us), (4, 100)]:
        assert float(total[column]) == pytest.approx(expected, abs=0.01)
        assert sum(float(row[column]) for row in rows) == pytest.approx(expected, abs=0.1)


@pytest.fixture
def hub_env(tmp_path):
    with MockHub() as hub:
        files = {"config.json": b"{}", "tokenizer.json": bytes(1500)}
        hub.commit(files | {"model.safetensors": bytes(300_000)})
        cache = str(tmp_path)
        yield {"HF_ENDPOINT": hub.url, "HF_HOME": cache, "HF_HUB_CACHE": cache, "HF_TOKEN": ""}


def test_pull(fata, hub_env):
    result = fata("pull", REPO, env=hub_env)
    assert (Path(result.stdout.decode().strip()) / "model.safetensors").stat().st_size == 300_000
    assert result.stderr.splitlines() == [
        "Downloading config.json (2 B)",
        "Downloading tokenizer.json (1.5 kB)",
        "Downloading model.safetensors (300.0 kB)",
    ]
    assert "org/absent" in fata("pull", "org/absent", env=hub_env, status=1).stderr


def test_pull_draws_a_bar_on_a_terminal(fata, hub_env):
    with Terminal(fata.command("pull", REPO), env=hub_env) as terminal:
        assert re.search(r"\rmodel.safetensors +100% \[#+\] 300.0 kB\r\n$", terminal.read_until())


def test_doctor(fata):
    report = fata("doctor").stdout.decode().lower()
    assert all(part in report for part in ["driver", "nvrtc", "cpu"])


def test_example(build_dir, smollm2):
    assert "Paris" in output_of(build_dir / "generate", smollm2, "The capital of France is")


def test_install(fata, build_dir, tiny, tmp_path):
    output_of("cmake", "--install", build_dir, "--prefix", tmp_path)
    assert output_of(tmp_path / "bin/fata", "--version") == fata("--version").stdout.decode()
    (pc_file,) = tmp_path.rglob("fata.pc")
    env = os.environ | {"PKG_CONFIG_PATH": str(pc_file.parent)}
    flags = output_of("pkg-config", "--cflags", "--libs", "fata", env=env).split()
    rpath = f"-Wl,-rpath,{pc_file.parents[1]}"
    output_of("cc", "-std=c17", ROOT / "examples/generate.c", *flags, rpath, "-o", tmp_path / "app")
    assert output_of(tmp_path / "app", tiny, "a") == output_of(build_dir / "generate", tiny, "a")


def test_run_script(build_dir, smollm2):
    if build_dir != ROOT / "build":
        pytest.skip("scripts/run always uses build/")
    reply = output_of(ROOT / "scripts/run", "--device", "cpu", "-p", QUESTION, "-n", 16)
    assert "Paris" in reply and "==>" not in reply
