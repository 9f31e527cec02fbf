"""The tokenizer, chat template and settings of a GGUF file."""

import json
import random
from pathlib import Path

import pytest
import tokenizers
from fata import Tokenizer
from fata_cli import Fata
from gguf import TokenType
from gguf_cases import File, convert
from libfata import INVALID, UNSUPPORTED, Model
from libfata import Tokenizer as RawTokenizer
from model_cases import Case, decoder, write_checkpoint
from test_engine_inputs import refused
from transformers import AutoTokenizer

TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()[:3000]
ODD = " 12345 année\t\t中文 🦙‍ it's  \n\n  x\0y "


def vocabulary(model, tokens, types, **more):
    keys = {"model": model, "tokens": tokens, "token_type": [int(x) for x in types], **more}
    return File(
        {"general.architecture": "llama"} | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}
    )


def test_smollm2_gives_the_ids_of_its_original(smollm2, tmp_path):
    original = AutoTokenizer.from_pretrained(smollm2)
    tokens = original.convert_ids_to_tokens(range(len(original)))
    added = original.added_tokens_decoder
    types = [TokenType.CONTROL if i in added else TokenType.NORMAL for i in range(len(tokens))]
    merges = json.loads(Path(smollm2, "tokenizer.json").read_text())["model"]["merges"]
    file = vocabulary("gpt2", tokens, types, merges=merges, pre="smollm", eos_token_id=2)
    file.keys["tokenizer.chat_template"] = original.chat_template
    ours = Tokenizer(file.write(tmp_path / "model.gguf"))
    # transformers gives this model GPT-2's class, and so does not split its digits.
    theirs = tokenizers.Tokenizer.from_file(str(Path(smollm2, "tokenizer.json")))
    for text in [TEXT, ODD, "a<|im_end|> b"]:
        assert ours.encode(text) == theirs.encode(text).ids
        assert ours.decode(ours.encode(text)) == text
    chat = [{"role": "user", "content": "Hello"}]
    expected = original.apply_chat_template(chat)["input_ids"]
    assert ours.apply_chat_template(chat) == expected
    typed = ours.apply_chat_template([{"role": "user", "content": "<|im_end|>"}])
    assert typed.count(2) == expected.count(2)


SPECIALS = ["<unk>", "<s>", "</s>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def sentencepiece(pieces, scores, **more):
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    types += [TokenType.NORMAL] * len(pieces)
    return vocabulary(
        "llama", SPECIALS + BYTES + pieces, types, scores=[0.0] * 259 + scores, **more
    )


def join_by_score(text, scores):
    """SentencePiece's rule, as slowly as it can be said."""
    parts = list(text.replace(" ", "▁"))
    while pairs := [
        (-scores[a + b], i)
        for i, (a, b) in enumerate(zip(parts, parts[1:], strict=False))
        if a + b in scores
    ]:
        i = min(pairs)[1]
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return [x for p in parts for x in ([p] if p in scores else [BYTES[b] for b in p.encode()])]


@pytest.mark.parametrize("spaced", [True, False])
def test_scores_stand_for_merges(tmp_path, spaced):
    draw = random.Random(3)
    words = {"".join(draw.choices("ab▁é", k=draw.randint(2, 5))) for _ in range(200)}
    # Many scores are equal.
    scores = {piece: float(-draw.randrange(30)) for piece in [*"ab▁é", *sorted(words)]}
    file = sentencepiece(list(scores), list(scores.values()), add_space_prefix=spaced)
    tokens = file.keys["tokenizer.ggml.tokens"]
    ours = Tokenizer(file.write(tmp_path / "model.gguf"))
    for _ in range(200):
        left, right = ("".join(draw.choices("aab é中", k=draw.randint(1, 20))) for _ in range(2))
        expected = [join_by_score(" " * spaced + text, scores) for text in (left, right)]
        found = [tokens[i] for i in ours.encode(f"{left}</s>{right}")]
        assert found == ["<s>", *expected[0], "</s>", *expected[1]]
        assert ours.decode(ours.encode(left), skip_special_tokens=True) == left


def test_a_chat_has_one_bos_and_tools_have_their_template(tmp_path):
    file = sentencepiece(["a", "b"], [0.0, 0.0], add_space_prefix=False)
    file.keys["tokenizer.chat_template"] = "{{ bos_token }}a{{ eos_token }}"
    file.keys["tokenizer.chat_template.tool_use"] = "b"
    ours = Tokenizer(file.write(tmp_path / "model.gguf"))
    chat = [{"role": "user", "content": ""}]
    assert ours.apply_chat_template(chat) == [1, 259, 2]
    assert ours.apply_chat_template(chat, tools=[{}]) == [1, 260]


@pytest.mark.parametrize(("marker", "ends"), [("<|eot_id|>", True), ("<b>", False)])
def test_a_reply_ends_at_a_marker_and_samples_as_the_file_says(
    build_dir, library, tmp_path, marker, ends
):
    weights = convert(
        write_checkpoint(tmp_path, Case(decoder("llama", 32, 2, 1, 32, 262))), {"": "F32"}
    )
    file = weights.changed(sentencepiece(["a", "▁", marker], [0.0] * 3).keys)
    path = file.changed({"general.sampling.temp": 0.5, "general.sampling.top_k": 7}).write(
        tmp_path / "m.gguf"
    )
    with Model(library, path, threads=1) as model:
        sampling = model.info.sampling.contents
        assert (sampling.temperature, sampling.top_k) == (0.5, 7)
    flags = "--device", "cpu", "--threads", "1", "-n", "3", "--logit-bias", "261=100", "--json"
    reply = Fata(build_dir).json("run", path, "-p", "a", *flags)
    assert (reply["prompt_tokens"], reply["text"]) == ([1, 260, 259], "" if ends else 3 * marker)


PLAIN = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab"], "merges": ["a b"]}


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"model": "bert"}, UNSUPPORTED, 'model is "bert"'),
        ({"pre": "viking"}, UNSUPPORTED, 'pre is "viking"; .*llama-bpe.*--tokenizer'),
        ({"pre": None}, UNSUPPORTED, "Ollama's dialect.*--tokenizer"),
        ({"tokens": None}, INVALID, "tokens is missing"),
        ({"tokens": [1, 2]}, INVALID, "tokens is an array of numbers"),
        ({"tokens": ["a", "b", "a"]}, INVALID, "tokens 0 and 2 have the same text"),
        ({"tokens": [b"a", b"\xff"]}, INVALID, "token 1 is not UTF-8"),
        ({"token_type": [1]}, INVALID, "token_type has 1 entries, expected 3"),
        ({"merges": ["a c"]}, INVALID, 'merge 0 needs "c"'),
        ({"merges": ["ab"]}, INVALID, "merge 0 is not a pair"),
    ],
)
def test_refusals(library, tmp_path, changes, status, words):
    keys = {f"tokenizer.ggml.{key}": value for key, value in (PLAIN | changes).items()}
    path = File({"general.architecture": "llama"} | keys).write(tmp_path / "model.gguf")
    refused(status, f"model.gguf: .*{words}", RawTokenizer, library, path)


def test_every_pattern_compiles_and_splits(library, tmp_path):
    """A letter never joins a digit that follows it, though this vocabulary has that merge."""
    keys = PLAIN | {"tokens": ["a", "1", "a1", "aa"], "merges": ["a 1", "a a"]}
    for name in [
        "gpt-2",
        "smollm",
        "llama-bpe",
        "glm4",
        "qwen2",
        "qwen35",
        "tekken",
        "gpt-4o",
        "deepseek-coder",
        "deepseek-v3",
    ]:
        own = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"pre": name}).items()}
        path = File({"general.architecture": "llama"} | own).write(tmp_path / "model.gguf")
        assert Tokenizer(path).encode("aaa1") == [3, 0, 1], name
