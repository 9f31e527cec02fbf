"""The tokenizer against transformers, on real tokenizers and on small ones of each family."""

import json
import random
import subprocess
import unicodedata
from functools import cache

import pytest
from hub_models import TOKENIZER_FILES, download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer

FRAGMENTS = [
    *["the", " the", "The", " quick", "brown", " fox", "ing", "HTTPServer", "a", "aaaa", "x_y"],
    *[" ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\x0b", "\x1c", "\x00", "\x7f", "\xad"],
    *["\x85", "\xa0", "\u180e", "\u2028", "\u3000", "\u200d", "\ufeff", "▁", "▁▁", "Ġ"],
    *["'s", "'S", "'ll", "'\u017f", "1", "42", "12345", "3.14", "٣", "²", "Ⅷ", "-", "--", "?!"],
    *["é", "e\u0301", "\u0323", "\u0307", "\u212b", "\u0958", "가", "\u1100\u1161", "\u11a8"],
    *["\u11a7", "привет", "你好", "世界", "नमस्ते", "ไทย", "😀", "👩\u200d💻", "\U0010ffff"],
    *["<", "<|", "|>", "<s", "<0x41>", "/", "\\", '"'],
]
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PHI4_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{ENDING}"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FLAGGED_TOKENS = [
    AddedToken("<|end|>", special=True, normalized=False, rstrip=True),
    AddedToken("<left>", normalized=False, lstrip=True),
    AddedToken("<both>", normalized=True, lstrip=True, rstrip=True),
    AddedToken("word", normalized=False, single_word=True),
    AddedToken("two wörds", normalized=True),
    AddedToken("<think>", normalized=False),
    AddedToken("<think>>", normalized=False),
    AddedToken("\n\n\n", normalized=False),
]


def random_texts(count, extra=(), seed=0):
    rng = random.Random(seed)
    parts = FRAGMENTS + 2 * list(extra)
    return ["", *parts, *("".join(rng.choices(parts, k=rng.randint(2, 14))) for _ in range(count))]


@cache
def trained(byte_level):
    """A vocabulary and its merges. The SentencePiece-like one lacks some characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(use_regex=False) if byte_level else pre.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        initial_alphabet=pre.ByteLevel.alphabet() if byte_level else [],
        special_tokens=["<unk>", "<s>", "</s>"],
        show_progress=False,
    )
    corpus = [text.replace("😀", "").replace("好", "") for text in random_texts(600, seed=1)]
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    # Only ignore_merges can reach the last one.
    more = ["Ġwhole"] if byte_level else [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = dict.fromkeys(sorted(model["vocab"], key=model["vocab"].get) + more)
    return {token: i for i, token in enumerate(tokens)}, [tuple(m) for m in model["merges"]]


def template(single):
    return processors.TemplateProcessing(single, special_tokens=[("<s>", 1), ("</s>", 2)])


def assemble(model, stages):
    tokenizer = Tokenizer(model)
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.add_tokens(FLAGGED_TOKENS)
    return json.loads(tokenizer.to_str())


def byte_level(*splits, ignore_merges=False, **stages):
    spell = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    defaults = {"pre_tokenizer": pre.Sequence([*splits, spell]), "decoder": decoders.ByteLevel()}
    return assemble(models.BPE(*trained(True), ignore_merges=ignore_merges), defaults | stages)


def sentencepiece(byte_fallback=True, fuse_unk=True, **stages):
    model = models.BPE(
        *trained(False), unk_token="<unk>", byte_fallback=byte_fallback, fuse_unk=fuse_unk
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    defaults = {
        "decoder": decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)]),
        "post_processor": template("<s> $A"),
    }
    return assemble(model, defaults | stages)


def words(regex):
    return pre.Split(Regex(regex), "isolated")


def llama2():
    return sentencepiece(normalizer=norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]))


def llama3():
    post = processors.Sequence([processors.ByteLevel(), template("<s> $A")])
    return byte_level(words(LLAMA3_WORDS), ignore_merges=True, post_processor=post)


def qwen():
    return byte_level(words(LLAMA3_WORDS.replace("{1,3}", "")), normalizer=norm.NFC())


def metaspace(scheme):
    return sentencepiece(
        byte_fallback=False,
        fuse_unk=scheme == "first",
        pre_tokenizer=pre.Sequence([pre.Digits(), pre.Metaspace(prepend_scheme=scheme)]),
        decoder=decoders.Metaspace(prepend_scheme=scheme),
        post_processor=template("<s> <s> $A </s>"),
    )


LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
CODE_LLAMA = {"tokenizer_class": "CodeLlamaTokenizer"}
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
LISTED = {
    "1": {"content": "<s>", "special": True, "rstrip": True, "normalized": False},
    "9001": {"content": "<later>"},
    "9000": {"content": "<sooner>", "lstrip": True, "normalized": False},
}

# Name: what makes tokenizer.json, the model type, tokenizer_config.json.
STYLES = {
    "llama2": (llama2, "llama", LLAMA),
    "llama2-legacy": (llama2, "llama", LLAMA | {"legacy": True, "add_bos_token": False}),
    "llama2-no-space": (llama2, "llama", LLAMA | {"add_prefix_space": False}),
    "llama2-listed": (llama2, "llama", LLAMA | {"added_tokens_decoder": LISTED}),
    "code-llama": (llama2, "llama", CODE_LLAMA),
    "code-llama-bare": (
        lambda: llama2() | {"post_processor": None},
        "llama",
        CODE_LLAMA | {"add_prefix_space": False, "fill_token": None},
    ),
    "own-code": (qwen, "qwen2", PLAIN | {"auto_map": {"AutoTokenizer": ["a.B", None]}}),
    "own-roles": (
        llama3,
        "llama",
        PLAIN | {"a_token": "<a>", "b_token": {"__type": "AddedToken", "content": "<s>b"}},
    ),
    "llama3": (llama3, "llama", PLAIN | {"add_eos_token": True}),
    "llama3-listed": (llama3, "llama", PLAIN | {"added_tokens_decoder": LISTED}),
    "llama3-split-special": (llama3, "llama", PLAIN | {"split_special_tokens": True}),
    "llama3-no-config": (llama3, "llama", None),
    "phi3": (llama2, "phi3", LLAMA | {"eos_token": {"__type": "AddedToken", "content": "<|end|>"}}),
    "mistral": (
        lambda: sentencepiece(pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False)),
        "mistral",
        LLAMA | {"legacy": True},
    ),
    "mistral-tekken": (lambda: byte_level(words(TEKKEN_WORDS)), "mistral", PLAIN),
    "qwen2": (qwen, "qwen2", LLAMA | {"eos_token": "<|end|>", "add_bos_token": True}),
    "qwen3": (
        qwen,
        "qwen3",
        {
            "tokenizer_class": "Qwen2Tokenizer",
            "add_prefix_space": True,
            "unk_token": None,
            "image_token": "<image>",
            "additional_special_tokens": ["<extra>", "<left>"],
        },
    ),
    "gemma": (lambda: sentencepiece(normalizer=norm.Replace(" ", "▁")), "gemma2", {}),
    "gemma3": (
        lambda: sentencepiece(
            normalizer=norm.Replace(" ", "▁"), pre_tokenizer=pre.Split(" ", "merged_with_previous")
        ),
        "gemma3",
        {"tokenizer_class": "GemmaTokenizer", "extra_special_tokens": {"boi_token": "<image>"}},
    ),
    "phi4-mini": (
        lambda: byte_level(pre.Split(Regex(PHI4_WORDS), "removed", invert=True)),
        "phi3",
        {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|end|>", "add_prefix_space": False},
    ),
    "mixtral": (llama2, "mixtral", LLAMA | {"legacy": False, "add_bos_token": True}),
    "qwen3-moe": (qwen, "qwen3_moe", {"tokenizer_class": "Qwen2Tokenizer", "unk_token": None}),
    "gpt2-space": (byte_level, "gpt2", {"add_prefix_space": True}),
    "digits": (lambda: byte_level(pre.Digits(individual_digits=True)), "llama", PLAIN),
    "metaspace-first": (lambda: metaspace("first"), "llama", PLAIN),
    "metaspace-always": (lambda: metaspace("always"), "llama", PLAIN),
    "metaspace-never": (lambda: metaspace("never"), "llama", PLAIN),
    "no-decoder": (lambda: llama2() | {"decoder": None}, "llama", PLAIN),
}
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]


def write_folder(folder, **files):
    for name, value in files.items():
        if value is not None:
            (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


class Tool:
    """tests/tools/tokenizer_tool.c on one folder."""

    def __init__(self, build_dir, folder):
        self.command = [build_dir / "tokenizer_tool", folder]

    def run(self, requests):
        lines = "".join(f"{request}\n" for request in requests).encode()
        return subprocess.run(self.command, input=lines, capture_output=True, timeout=60)

    def ask(self, requests):
        result = self.run(requests)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    def encode(self, texts, add_special=True):
        raw = [text if isinstance(text, bytes) else text.encode() for text in texts]
        return self.ask(f"encode {add_special:d} {text.hex()}" for text in raw)

    def stream(self, sequences, continues=False):
        return self.ask(f"decode {continues:d} {' '.join(map(str, ids))}" for ids in sequences)

    def decode(self, sequences, continues=False):
        return ["".join(pieces) for pieces in self.stream(sequences, continues)]

    def refusal(self):
        result = self.run([])
        assert result.returncode == 3, result.stderr
        return result.stderr.decode()


@pytest.fixture
def make_tool(build_dir, tmp_path):
    return lambda tokenizer, **files: Tool(
        build_dir, write_folder(tmp_path, tokenizer=tokenizer, **files)
    )


@pytest.fixture(scope="module", params=[*REAL, *STYLES])
def pair(request, build_dir, tmp_path_factory):
    """Our tokenizer and transformers', on the same folder."""
    if request.param in REAL:
        folder = download(request.param, TOKENIZER_FILES)
    else:
        make, model_type, config = STYLES[request.param]
        folder = write_folder(
            tmp_path_factory.mktemp(request.param),
            tokenizer=make(),
            tokenizer_config=config,
            config={"model_type": model_type},
        )
    return Tool(build_dir, folder), AutoTokenizer.from_pretrained(folder)


def texts_for(oracle, count):
    tokens = [token.content for token in FLAGGED_TOKENS] + sorted(oracle.get_added_vocab())
    # In a batch, transformers takes Code Llama's gap for a token like any other.
    return random_texts(count, [*(t for t in tokens if t != "<FILL_ME>"), " whole"])


def assert_same(inputs, ours, theirs):
    for given, got, expected in zip(inputs, ours, theirs, strict=True):
        assert got == expected, ascii(given)


def test_encode(pair):
    tool, oracle = pair
    texts = texts_for(oracle, 500)
    for add_special in [True, False]:
        expected = oracle(texts, add_special_tokens=add_special).input_ids
        assert_same(texts, tool.encode(texts, add_special), expected)


def test_eos_id(pair):
    tool, oracle = pair
    assert tool.ask(["eos"]) == [-1 if oracle.eos_token_id is None else oracle.eos_token_id]


def test_decode(pair):
    tool, oracle = pair
    sequences = oracle(texts_for(oracle, 200)).input_ids
    # By id, since transformers overlooks a special token that the normalizer changes.
    special = {i for i, token in oracle.added_tokens_decoder.items() if token.special}
    kept = [[i for i in ids if i not in special] for ids in sequences]
    expected = [oracle.decode(ids, skip_special_tokens=True) for ids in kept]
    assert_same(sequences, tool.decode(sequences), expected)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["isolated", "removed", "contiguous", "merged_with_previous", "merged_with_next"]
)
def test_split(make_tool, behavior, invert):
    texts = random_texts(200)
    for pattern in [" ", Regex(r"[\s\d]|^a|n$"), Regex("a*"), Regex(r"[^\S\n]+")]:
        file = byte_level(pre.Split(pattern, behavior, invert))
        expected = [e.ids for e in Tokenizer.from_str(json.dumps(file)).encode_batch(texts)]
        assert_same(texts, make_tool(file).encode(texts), expected)


def test_nfc(make_tool):
    rng = random.Random(0)
    # Unicode 3.2 is what every version of both libraries knows.
    old = unicodedata.ucd_3_2_0
    chars = [chr(c) for c in range(0x30000) if old.category(chr(c)) not in ("Cs", "Cn")]
    marks = [c for c in chars if old.combining(c)]
    composed = [c for c in chars if old.normalize("NFD", c) != c and not "각" < c <= "힣"]
    texts = [
        rng.choice([c, old.normalize("NFD", c)]) + "".join(rng.choices(marks, k=rng.randint(0, 4)))
        for c in composed
    ]
    texts += ["가" + chr(c) for c in range(0x1100, 0x1200)]
    tool = make_tool(byte_level(normalizer=norm.NFC()))
    assert_same(texts, tool.decode(tool.encode(texts)), map(norm.NFC().normalize_str, texts))


def test_older_files(make_tool, tmp_path):
    file = byte_level()
    file["model"]["merges"] = [" ".join(merge) for merge in file["model"]["merges"]]
    tool = make_tool(
        file,
        config={"model_type": "gpt2"},
        tokenizer_config={"eos_token": "</s>"},
        special_tokens_map={
            "eos_token": {"content": "<stop>", "lstrip": True},
            "additional_special_tokens": ["<extra>"],
        },
        added_tokens={"<old>": 5000},
    )
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    texts = texts_for(oracle, 200)
    assert_same(texts, tool.encode(texts), oracle(texts).input_ids)
    assert tool.ask(["eos"]) == [oracle.eos_token_id]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gpt2", None),
        ("qwen2", {"added_tokens_decoder": LISTED, "add_bos_token": True}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "bos_token": "<s>"}),
        ("qwen3", {"tokenizer_class": "Qwen2Tokenizer", "add_eos_token": True}),
    ],
)
def test_vocab_and_merges(make_tool, tmp_path, model_type, config, ending):
    vocab, merges = trained(True)
    lines = ["#version: 0.2", *map(" ".join, merges), ""]
    (tmp_path / "merges.txt").write_text("\n".join(lines), "utf-8", newline=ending)
    tool = make_tool(
        None,
        vocab=vocab,
        tokenizer_config=config,
        config={"model_type": model_type},
        added_tokens={"<old>": len(vocab)},
    )
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    texts = texts_for(oracle, 200)
    sequences = oracle(texts).input_ids
    assert_same(texts, tool.encode(texts), sequences)
    assert_same(texts, tool.decode(sequences), oracle.decode(sequences, skip_special_tokens=True))


def test_code_llama_fills_a_gap(make_tool, tmp_path):
    tool = make_tool(llama2(), tokenizer_config=CODE_LLAMA, config={"model_type": "llama"})
    for text in ["the<FILL_ME>fox", "<FILL_ME> the\n", " a </s><FILL_ME><s>a", "the <FILL_ME>"]:
        # Anew, since filling a gap leaves it with another normalizer.
        assert tool.encode([text]) == [AutoTokenizer.from_pretrained(tmp_path).encode(text)], text
    assert "more than once" in tool.encode(["a<FILL_ME>b<FILL_ME>c"])[0]


def test_ids_written_as_reals(make_tool, tmp_path):
    texts = random_texts(50, ["<old>", "<older>", "<left>"])
    tool = make_tool(llama3(), added_tokens={"<old>": 5001, "<older>": 5000})
    expected = tool.encode(texts)
    for path in tmp_path.iterdir():
        path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    assert tool.encode(texts) == expected


@pytest.mark.parametrize(
    ("fix", "version", "changes"),
    [(True, "4.50.0", True), (False, "4.50.0", False), (True, "5.0.0", False)],
)
def test_fix_mistral_regex(make_tool, tmp_path, fix, version, changes):
    file = byte_level(words(LLAMA3_WORDS))
    texts = random_texts(200)
    unfixed = make_tool(file).encode(texts)
    # Only a vocabulary of Tekken's size is taken for it.
    file["model"]["vocab"] |= {f"filler{i}": 2000 + i for i in range(100_000)}
    file["model"]["vocab"] |= {token["content"]: token["id"] for token in file["added_tokens"]}
    tool = make_tool(
        file,
        tokenizer_config=PLAIN | {"fix_mistral_regex": fix},
        config={"model_type": "mistral", "transformers_version": version},
    )
    expected = AutoTokenizer.from_pretrained(tmp_path)(texts).input_ids
    assert_same(texts, tool.encode(texts), expected)
    assert (expected != unfixed) == changes


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("fast_tokenizer_files", ["tokenizer.4.0.json"]),
        ("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", True),
        ("chat_control_tokens", "<think>"),
    ],
)
def test_settings_that_are_not_applied_are_refused(make_tool, key, value):
    config = {key: value, "clean_up_tokenization_spaces": True}
    assert f"tokenizer_config.json: {key}" in make_tool(llama3(), tokenizer_config=config).refusal()


def test_byte_level_file_that_names_the_llama_class_keeps_its_stages(make_tool):
    texts = random_texts(50)
    expected = make_tool(llama3()).encode(texts)
    assert make_tool(llama3(), tokenizer_config=LLAMA).encode(texts) == expected


@pytest.mark.parametrize("make", [llama3, qwen, llama2])
def test_long_runs_take_no_quadratic_time(make_tool, make):
    file = make()
    blank = {"id": 9000, "content": "\t", "lstrip": True, "rstrip": True, "normalized": False}
    tool = make_tool(file | {"added_tokens": [*file["added_tokens"], blank]})
    units = ["a", " ", "\t", "\n ", "1", "<", "<s>", "\u0307\u0323"]
    # Quadratic work would run into the tool's time limit.
    for ids in tool.encode(unit * 300_000 for unit in units):
        assert isinstance(ids, list), ids
    texts = [unit * 3000 for unit in units]
    expected = [e.ids for e in Tokenizer.from_str(json.dumps(file)).encode_batch(texts)]
    assert make_tool(file).encode(texts) == expected


def test_runaway_regex_is_an_error(make_tool):
    [message] = make_tool(byte_level(words(r"(a|aa)+$"))).encode(["a" * 60 + "b"])
    assert "(a|aa)+$" in message and "limit" in message


@pytest.mark.parametrize(
    "bad", [b"\x80", b"\xc0\x80", b"\xe2\x82", b"\xe2\x82a", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"]
)
def test_invalid_utf8_is_located(make_tool, bad):
    [message] = make_tool(llama3()).encode(["aé".encode() + bad])
    assert message == f"cannot tokenize the text: invalid UTF-8 at byte offset 3 (0x{bad[0]:02X})"


def test_bytes(build_dir):
    tool = Tool(build_dir, "--bytes")
    assert tool.encode(["", "a\0é"]) == [[], [97, 0, 0xC3, 0xA9]]
    assert tool.ask(["eos"]) == [-1]
    assert tool.stream([[0xE2, 256, 0x82, -1, 0xAC, 0xE2]]) == [["", "", "", "", "€", "", "\ufffd"]]
    rng = random.Random(0)
    edges = bytes.fromhex("00 41 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ed ef f0 f1 f4 f5 ff")
    sequences = [rng.choices(edges, k=6) for _ in range(5000)]
    expected = [bytes(ids).decode(errors="replace") for ids in sequences]
    assert_same(sequences, tool.decode(sequences), expected)


def test_any_ids_decode(make_tool):
    file = llama3()
    oracle = Tokenizer.from_str(json.dumps(file))
    rng = random.Random(0)
    sequences = [rng.choices(range(oracle.get_vocab_size() + 50), k=8) for _ in range(1000)]
    assert_same(sequences, make_tool(file).decode(sequences), oracle.decode_batch(sequences))


@pytest.mark.parametrize("make", [llama2, lambda: metaspace("always")])
def test_continuation_keeps_its_leading_space(make_tool, make):
    tool = make_tool(make())
    ids = tool.encode(["the fox"])
    assert tool.decode(ids) == ["the fox"]
    assert tool.decode(ids, continues=True) == [" the fox"]


def split(pattern, behavior="Isolated"):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}


SWELLING = [{"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 10}] * 16


def decoder_steps(*types):
    return {"type": "Sequence", "decoders": [{"type": name} for name in types]}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.type", "Unigram", 'model "Unigram" is not supported'),
        ("model.dropout", 0.1, "BPE with dropout"),
        ("model.end_of_word_suffix", "</w>", "BPE with end_of_word_suffix"),
        ("model.vocab", {"a": -1}, 'the id of token "a"'),
        ("model.vocab", {"\0": 0, "\ufdd0": 1}, "both U+0000 and U+FDD0"),
        ("model.merges", ["a"], "merge 0 is not a pair"),
        ("model.merges", [["a", "nowhere"]], 'merge 0 needs "nowhere"'),
        ("normalizer", {"type": "NFKC"}, 'normalizer "NFKC" is not supported'),
        ("normalizer", {"type": "Prepend"}, 'normalizer Prepend: "prepend" must be a string'),
        ("pre_tokenizer", {"type": "Whitespace"}, 'pre_tokenizer "Whitespace" is not supported'),
        ("pre_tokenizer", {"type": "Metaspace", "replacement": ""}, "expected one character"),
        ("pre_tokenizer", split("("), 'regex "(": missing closing parenthesis'),
        ("pre_tokenizer", split("[a&&b]"), 'regex syntax "&&"'),
        ("pre_tokenizer", split(r"\p{N}{1,3}+"), 'regex syntax "{1,3}+"'),
        ("pre_tokenizer", split(r"\p{Han}"), r'regex syntax "\p{Han}"'),
        ("pre_tokenizer", split("a", "Other"), 'behavior "Other"'),
        ("post_processor", {"type": "BertProcessing"}, 'post_processor "BertProcessing"'),
        ("decoder", {"type": "WordPiece"}, 'decoder "WordPiece" is not supported'),
        ("decoder", decoder_steps("Fuse", "ByteFallback"), "after an operation that joins tokens"),
        ("decoder", decoder_steps(*["Fuse"] * 17), "more than 16 operations"),
        ("normalizer", {"type": "Sequence", "normalizers": SWELLING}, "4096 times as long"),
        ("decoder", {"type": "Sequence", "decoders": SWELLING}, "4096 times as long"),
        ("added_tokens", [{"id": 1}], "added_tokens: a token must be"),
    ],
)
def test_refusals(make_tool, tmp_path, key, value, message):
    file = llama3()
    (file["model"] if "." in key else file)[key.removeprefix("model.")] = value
    refusal = make_tool(file).refusal()
    assert refusal.startswith(f"{tmp_path}/tokenizer.json: ") and message in refusal


def test_unusable_folders(make_tool, tmp_path):
    tool = make_tool(None)
    assert f"{tmp_path}/tokenizer.json" in tool.refusal()
    assert "has no tokenizer" in tool.refusal()
    (tmp_path / "tokenizer.model").touch()
    assert "only as tokenizer.model" in tool.refusal()
    (tmp_path / "merges.txt").write_text("a b\n")
    assert "must be GPT2Tokenizer or" in make_tool(None, vocab={"a": 0}).refusal()
    refusal = make_tool(None, config={"model_type": "gpt2"}).refusal()
    assert 'vocab.json and merges.txt: merge 0 needs "b"' in refusal
    (tmp_path / "tokenizer.json").write_text('{"model": "\\u0000\\')
    assert "tokenizer.json: invalid JSON at line 1" in tool.refusal()
    tool = make_tool(llama3(), tokenizer_config={"tokenizer_class": "BertTokenizer"})
    assert 'tokenizer_config.json: tokenizer_class "BertTokenizer" is not' in tool.refusal()


def slots(value):
    """Every container and key in a JSON value, but few of a long table's."""
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys[:2] if len(keys) > 10 else keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


@pytest.mark.parametrize("make", [llama2, llama3])
def test_damaged_files_fail_cleanly(make_tool, make):
    rng = random.Random(0)
    config = PLAIN | {"added_tokens_decoder": json.loads(json.dumps(LISTED))}
    files = {"tokenizer": make(), "tokenizer_config": config}
    requests = [f"encode 1 {' the <s> é😀 word'.encode().hex()}", "decode 0 1 70 400", "eos"]
    for container, key in list(slots(files["tokenizer"])) + list(slots(config)):
        intact = container[key]
        container[key] = rng.choice([None, -1, 2**40, "", "\0", [], {}, [[]]])
        result = make_tool(**files).run(requests)
        assert result.returncode == 0 or (result.returncode == 3 and b".json" in result.stderr)
        container[key] = intact
