"""seeds.py FOLDER: writes each fuzz target's seeds to FOLDER/TARGET, and its words to TARGET.dict.

Every seed is a good input. The comment at the top of each target names the parts.
"""

import json
import math
import random
import re
import struct
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests/python"))

from template_cases import CHATS, FORMS, TOOLS, VARIABLES, random_layout  # noqa: E402


def join(*parts):
    texts = [json.dumps(part) if isinstance(part, dict) else part for part in parts]
    return b"\n====\n".join(text.encode() if isinstance(text, str) else text for text in texts)


def safetensors():
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]},
        "b": {"dtype": "F4", "shape": [0], "data_offsets": [12, 12]},
        "c": {"dtype": "I32", "shape": [], "data_offsets": [12, 16]},
    }
    text = json.dumps(header).encode() + b"  "
    yield struct.pack("<Q", len(text)) + text + bytes(16)
    yield join({"weight_map": {"a": "1.safetensors", "b": "more/2.safetensors"}})


WIDTH = 64
SIZES = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "vocab_size": 9,
    "max_position_embeddings": 200,
    "tie_word_embeddings": True,
}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 50}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1, "mscale": 1, "truncate": True}
LONGROPE = {"type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}
FAMILIES = [
    {"rope_scaling": LLAMA3 | SCALED, "rms_norm_eps": 1e-5, "eos_token_id": [1, 2]},
    {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9, "dtype": "float16"},
    {"model_type": "qwen3", "rope_parameters": YARN | SCALED | {"rope_theta": 1e6}},
    {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2},
    {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2},
    {"model_type": "mistral", "sliding_window": 7, "layer_types": ["sliding_attention"]},
    {"model_type": "gemma3", "text_config": SIZES | {"sliding_window_pattern": 2}},
    {"model_type": "phi3", "partial_rotary_factor": 0.5, "rope_scaling": LONGROPE | SCALED},
    {"model_type": "gpt2", "n_inner": 20, "activation_function": "gelu_new"},
]


def compressed(form, **weights):
    groups = {"all": {"targets": ["Linear", "re:.*_proj$"], "weights": weights}}
    method = {"quant_method": "compressed-tensors", "format": form}
    return method | {"ignore": ["lm_head"], "config_groups": groups}


GROUPS = {"bits": 4, "group_size": 32}
BY_LAYER = {f"{x}layers.0.self_attn.q_proj": {"quant_algo": "FP8_PB_WO"} for x in ["", "model."]}
# Each quantization_config, and the tensors of a matrix.
QUANTIZED = [
    (
        {"quant_method": "fp8", "weight_block_size": [16, 32], "modules_to_not_convert": ["x"]},
        ["weight F8_E4M3 64 64", "weight_scale_inv F8_E8M0 4 2"],
    ),
    ({"quant_method": "fbgemm_fp8"}, ["weight F8_E4M3 64 64", "weight_scale F32 64 1"]),
    (
        {"quant_method": "awq", "version": "gemm", **GROUPS},
        ["qweight I32 64 8", "qzeros I32 2 8", "scales F16 2 64"],
    ),
    (
        {"quant_method": "gptq", "desc_act": True, "dynamic": {"+:.*up": GROUPS}, **GROUPS},
        ["qweight I32 8 64", "qzeros I32 2 8", "scales F16 2 64", "g_idx I32 64"],
    ),
    (
        compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False, actorder="group"),
        ["weight_packed I32 64 8", "weight_scale BF16 64 2", "weight_zero_point I32 8 2"]
        + ["weight_g_idx I32 64"],
    ),
    (
        compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
        ["weight I8 64 64", "weight_scale F32 64 1", "weight_zero_point I8 64 1"],
    ),
    (
        compressed("float-quantized", type="float", strategy="block", block_structure=[24, 64]),
        ["weight F8_E4M3 64 64", "weight_scale F32 3 1"],
    ),
    (
        compressed("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32),
        ["weight_packed U8 64 32", "weight_scale U8 64 2"],
    ),
    (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_*"]},
        ["weight U8 64 32", "weight_scale F8_E4M3 64 4", "weight_scale_2 F32 1"],
    ),
    (
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": BY_LAYER},
        ["weight F8_E4M3 64 64", "weight_scale F32 1 1 1 1"],
    ),
]


def config():
    generation = {"do_sample": True, "top_k": 5, "top_p": 0.9, "temperature": 1, "eos_token_id": 3}
    for changes in FAMILIES + [{"quantization_config": scheme} for scheme, _ in QUANTIZED]:
        yield join(SIZES | changes, generation)


def checkpoint():
    """Only the first projection is quantised, so that few tensors must agree with a mutation."""
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    linears = [f"self_attn.{x}" for x in "kvo"] + [f"mlp.{x}" for x in ["gate", "up", "down"]]
    lines = ["embed_tokens.weight BF16 9 64", *(f"{name}.weight F32 64" for name in norms)]
    lines += [f"layers.0.{name}_proj.weight F16 64 64" for name in linears]
    groups = struct.pack(f"<{WIDTH}i", *[0, 1] * (WIDTH // 2))
    for scheme, tensors in QUANTIZED:
        own = [f"layers.0.self_attn.q_proj.{tensor}" for tensor in tensors]
        yield join(SIZES | {"quantization_config": scheme}, "\n".join(own + lines), groups)


def gguf_value(value):
    """Its type's number, and its bytes."""
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(x for _, x in items)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    number, form = {bool: (7, "?"), int: (4, "<I"), float: (6, "<f")}[type(value)]
    return number, struct.pack(form, value)


def gguf_file(keys, tensors):
    """A tensor of one axis is F32 ones, and any other is blocks of Q4_0."""
    header, data = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys)), b""
    for key, value in keys.items():
        number, text = gguf_value(value)
        header += gguf_value(key)[1] + struct.pack("<I", number) + text
    for name, shape in tensors.items():
        fields = len(shape), *shape[::-1], 0 if len(shape) == 1 else 2, len(data)
        header += gguf_value(f"{name}.weight")[1] + struct.pack(f"<I{len(shape)}QIQ", *fields)
        count = math.prod(shape)
        data += struct.pack("<f", 1) * count if len(shape) == 1 else bytes(count // 32 * 18)
        data += bytes(-len(data) % 32)
    return header + bytes(-len(header) % 32) + data


def gguf():
    sizes = {"block_count": 1, "context_length": 9, "embedding_length": 32}
    sizes |= {"feed_forward_length": 32, "attention.head_count": [2], "attention.key_length": 16}
    sizes |= {"attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-5}
    words = {"tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab"], "token_type": [2, 3, 3, 1, 1, 1]}
    scored = words | {"model": "llama", "scores": [0.0] * 6, "add_space_prefix": True}
    merged = words | {"model": "gpt2", "pre": "qwen2", "merges": ["a b"], "eos_token_id": 2}
    layer = {"attn_q": [32, 32], "attn_k": [16, 32], "attn_v": [16, 32], "attn_output": [32, 32]}
    layer |= {"attn_norm": [32], "ffn_norm": [32]}
    dense = {f"ffn_{x}": [32, 32] for x in ["gate", "up", "down"]}
    experts = {f"{name}_exps": [2, 32, 32] for name in dense} | {"ffn_gate_inp": [2, 32]}
    norms = {"attn_q_norm": [16], "attn_k_norm": [16]}
    norms |= {"post_attention_norm": [32], "post_ffw_norm": [32]}
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0}
    window = {"attention.sliding_window": 4, "attention.sliding_window_pattern": [True]}
    for name, own, tokens, tensors, outer in [
        ("llama", {}, scored, dense, {"rope_freqs": [8], "output": [6, 32]}),
        ("llama", yarn | {"expert_count": 2, "expert_used_count": 1}, merged, experts, {}),
        ("gemma3", window, scored, dense | norms, {}),
    ]:
        keys = {"general.architecture": name, "tokenizer.chat_template": "{{ bos_token }}"}
        keys |= {f"{name}.{key}": value for key, value in (sizes | own).items()}
        keys |= {f"tokenizer.ggml.{key}": value for key, value in tokens.items()}
        inner = {f"blk.0.{key}": shape for key, shape in (layer | tensors).items()}
        yield gguf_file(keys, outer | inner | {"token_embd": [6, 32], "output_norm": [32]})


def adapter():
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_rslora": False, "bias": "none"}
    patterns = {"rank_pattern": {"up_proj": 3}, "alpha_pattern": {r"0\..*": 1.5}}
    tensors = ["self_attn.q_proj.lora_A.weight BF16 2 8", "self_attn.q_proj.lora_B.weight F16 8 2"]
    tensors += ["mlp.up_proj.lora_A.weight F32 3 8", "mlp.up_proj.lora_B.weight F32 12 3"]
    lines = "\n".join(f"base_model.model.model.layers.0.{tensor}" for tensor in tensors)
    yield join(settings | patterns, lines, "abcd")


def step(kind, **fields):
    return {"type": kind, **fields}


def tokenizer():
    tokens = ["<unk>", "<s>", "</s>", "a", "b", "ab", "▁", "▁ab", "Ġ", "1", "<0xC3>", "<0xA9>"]
    vocab = {token: i for i, token in enumerate(tokens)}
    model = step("BPE", vocab=vocab, merges=["a b", "▁ ab"], unk_token="<unk>", fuse_unk=True)
    flags = {"special": True, "lstrip": True, "rstrip": False, "single_word": False}
    added = [{"id": 1, "content": "<s>", "normalized": False, **flags}, {"id": 12, "content": "b1"}]
    single = [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]
    post = step("TemplateProcessing", single=single, special_tokens={"<s>": {"ids": [1]}})
    spaces = step("Replace", pattern={"String": " "}, content="▁")
    unspaces = step("Replace", pattern={"String": "▁"}, content=" ")
    strip = step("Strip", content=" ", start=1, stop=0)
    words = step("Split", pattern={"Regex": r" ?\p{L}+|\s+(?!\S)"}, behavior="Isolated")
    bytewise = step("ByteLevel", add_prefix_space=True, use_regex=True)
    metaspace = step("Metaspace", replacement="▁", prepend_scheme="first", split=True)
    styles = [
        {
            "model": model | {"byte_fallback": True},
            "normalizer": step("Sequence", normalizers=[step("Prepend", prepend="▁"), spaces]),
            "decoder": step(
                "Sequence", decoders=[unspaces, step("ByteFallback"), step("Fuse"), strip]
            ),
        },
        {
            "model": model | {"merges": [["a", "b"]], "ignore_merges": True},
            "normalizer": step("NFC"),
            "pre_tokenizer": step("Sequence", pretokenizers=[words, step("Digits"), bytewise]),
            "decoder": bytewise,
        },
        {"model": model, "pre_tokenizer": metaspace, "decoder": metaspace},
    ]
    settings = [
        {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": "a"},
        {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": {"13": {"content": "<x>"}}},
        {"tokenizer_class": "Qwen2Tokenizer", "additional_special_tokens": ["<y>"]},
    ]
    older = [{"model_type": "llama"}, {"bos_token": {"content": "<s>"}}, {"<z>": 13}]
    for stages in styles:
        for own in settings:
            file = stages | {"added_tokens": added, "post_processor": post}
            yield join("ab ab1 <s>é  e\u0301\n11", file, own, *older)


CHAT_TEMPLATE = """{% macro show(x, n=2) %}{{ x | tojson(indent=n) }}{% endmacro %}
{%- set ns = namespace(count=0) %}
{%- for m in messages[::-1] if m.role != 'system' %}
  {%- set ns.count = ns.count + loop.index0 %}
  {%- if m.content is string and loop.first %}{{ m.content.split(' ')[-1] | trim }}
  {%- elif m.tool_calls is defined %}{{ show(m.tool_calls) }}{% continue %}
  {%- else %}{% filter upper %}{{ m['role'] ~ ns.count }}{% endfilter %}{% endif %}
{%- else %}{{ raise_exception('empty') }}{% endfor %}
{% set tail %}{{ '%5s|%d' % ('a', 1) }}{{ range(3) | list }}{% endset %}{{ tail }}"""
OPERANDS = {"num": "int3", "int": "int2", "real": "real2", "str": "str4", "any": "str1"}
OPERANDS |= {"list": "list1", "dict": "dict1", "bool": "int7"}


def template():
    yield join(CHAT_TEMPLATE, CHATS["parallel calls"])
    yield join(random_layout(random.Random(1), 3), {})
    used = {name: VARIABLES[name] for name in [*OPERANDS.values(), "int4", "list4"]}
    for forms in FORMS.values():
        for form in filter(str.strip, re.split("[;\n]", forms)):
            if re.search(r"\.index|\.join|sum\(", form):
                continue  # These operands do not suit them.
            filled = re.sub(rf"\$({'|'.join(OPERANDS)})", lambda hole: OPERANDS[hole[1]], form)
            yield join("{{ " + filled.strip() + " }}", used)


def program():
    for path in [*sorted(ROOT.glob("examples/*.fata")), ROOT / "tests/golden/small.fata"]:
        yield re.sub(rb"#.*\n", b"\n", path.read_bytes())


def manifest():
    text = re.sub(r"#.*\n", "", (ROOT / "examples/small.manifest").read_text())
    yield join(text)
    others = [
        'weight "gate.weight": f16[3, 64] router',
        'weight experts: f16[3, 64, 64] linear stack("experts.", ".up.weight")',
        'weight "joined.weight": f32[64, 128] linear transposed',
        'chosen = gather(experts, 0, argmax(linear(x, "gate.weight"), 1))',
        "x = reshape(linear(reshape(x, [rows, 1, 1, 64]), chosen), [2 * rows, 32])",
        'x = matmul(reshape(x, [rows, 64]), slice("joined.weight", 1, 64, 64))',
    ]
    text = text.replace("window(40)", "paged").replace("\nmodule", "end_id 2\nmodule")
    yield join(text.replace("scope head", "\n".join(others)))


NODE = {"properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
SCHEMAS = [
    {"type": "integer", "minimum": -12, "exclusiveMaximum": 907.5},
    {"type": ["string", "number", "boolean"], "minLength": 1, "maxLength": 3},
    {"items": {"enum": ["a", 1.5, None, {"b": [1]}]}, "minItems": 1, "maxItems": 3},
    {"properties": {"a": {"const": 1}, "b": True}, "required": ["a", "c"], "title": "T"},
    {"type": "object", "additionalProperties": {"type": "array", "items": False}},
    {"allOf": [{"$ref": "#/$defs/node"}], "$defs": {"node": NODE}},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 2.5, "multipleOf": 0.25},
    {"pattern": r"^(?!ab)(?=.{2,9}$)[^\d\s]\w*(-|\u00e9)?$", "minLength": 3},
    {"prefixItems": [{"format": "date"}, {"format": "ipv4"}], "items": {"pattern": "(?i)a|b+"}},
    {"items": {"type": "integer"}, "uniqueItems": True, "minItems": 2},
    {"items": {"enum": [1, "a", None]}, "uniqueItems": True},
    {"patternProperties": {"^a": True, "b$": False}, "propertyNames": {"maxLength": 2}},
    {"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "dependencies": {"a": ["c"]}},
    {"if": {"minimum": 3}, "then": {"type": "integer"}, "else": {"not": {"type": "string"}}},
    {"properties": {"a": True, "b": True}, "minProperties": 1, "maxProperties": 1},
]


def schema():
    return map(join, SCHEMAS)


def request():
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "When?"}]},
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "12", "tool_call_id": "1"},
    ]
    chat = {"model": "small", "messages": messages, "tools": TOOLS[1:]}
    sampling = {"temperature": 1, "top_p": 0.5, "top_k": 3, "seed": 1, "stop": ["a"]}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMAS[3]}}
    named = {"type": "function", "function": {"name": "now"}}
    scores = {"logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"cue": "<think>"}}
    stream = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 5}
    bodies = [
        chat | scores | {"tool_choice": named, "response_format": {"type": "json_object"}},
        sampling | stream | {"prompt": [[1, 2], "a"], "logit_bias": {"1": 2}, "n": 2, "echo": True},
        chat | {"think": True, "options": sampling | {"num_predict": 2}},
        {"prompt": "a", "system": "b", "format": SCHEMAS[2], "raw": False},
        chat | {"parallel_tool_calls": False},
        {"prompt": "a", "response_format": form},
        chat | {"format": "json"},
        {"prompt": "a", "raw": True},
        chat | {"tool_choice": "required"},
    ]
    hermes = '<think>\nHm</think>\nSo <tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    for i, body in enumerate(bodies):
        yield join(chr(ord("a") + i), body, hermes)


# A reply of each form, whose calls also serve as its chat template.
DEEP = "<\uff5ctool\u2581{}\uff5c>".format
CALLS, CALL, SEPARATOR = DEEP("calls\u2581begin"), DEEP("call\u2581begin"), DEEP("sep")
DSML = "\uff5cDSML\uff5c"
OBJECT = '{"name": "probe", "arguments": {"x": "1", "y": [true, "\\u00e9"]}}'
REPLIES = [
    f"<think>Hm</think>So <tool_call>{OBJECT}</tool_call>",
    '{"name": "probe", "parameters": {"x": 1}}; {"parameters": "{}", "name": "probe"}',
    "<tool_call>\n<function=probe>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>probe<arg_key>z</arg_key><arg_value>None</arg_value></tool_call>",
    f"[THINK]Hm[/THINK][TOOL_CALLS][{OBJECT}, {OBJECT}]",
    "<|channel|>analysis<|message|>Hm<|end|> to=functions.probe<|channel|>a<|message|>{}<|call|>",
    '<|channel>thought\nHm<channel|><|tool_call>call:probe{y:[<|"|>a<|"|>]}<tool_call|>',
    f"{CALLS}{CALL}probe{SEPARATOR}{{}}{CALL}function{SEPARATOR}probe```json{{}}```",
    f'<{DSML} calls><{DSML} invoke name="probe"><{DSML} parameter name="x" string="false">1'
    f"</{DSML} parameter></{DSML} invoke></{DSML} calls>",
    "<|tool_call_start|>[probe(x=-1e2, z='a\\'b'), probe()]<|tool_call_end|>",
]


def reply():
    tree = {"type": "object", "properties": {"a": {"$ref": "#/$defs/T"}}}
    properties = {"x": {"type": "integer"}, "y": {"type": "array"}, "t": {"$ref": "#/$defs/T"}}
    properties["z"] = {"anyOf": [{"type": "string"}, {"enum": [None, "a"]}]}
    parameters = {"properties": properties, "required": ["x"], "$defs": {"T": tree}}
    body = {"tools": [{"function": {"name": "probe", "strict": True, "parameters": parameters}}]}
    tag = r"</?(?:think|tool_call|arg_\w+|run)>|<[|\uff5c](?!DSML)[^>]*>"
    tag += r"|<\w+\|>|\[/?[A-Z_]+\]|" + DSML

    def seed(text, **config):
        tags = list(dict.fromkeys(re.findall(tag, text)))
        config["chat_template"] = "uncalled{% raw %}" + text + "{% endraw %}"
        config["added_tokens_decoder"] = {
            str(i): {"content": t, "special": i % 2 == 0} for i, t in enumerate(tags, 1)
        }
        return join(config, body, re.sub(tag, lambda m: chr(tags.index(m[0]) + 1), text))

    yield from map(seed, REPLIES)
    call = {"function": {"name": "{name}", "arguments": "{content}"}}
    run = {"open_pattern": r"<run>\s*(?P<name>\w+):", "close": "</run>", "transform": call}
    pairs = {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</a>", "value_parser": {"name": "json"}}
    each = {"name": "{name}", "arguments": "{arguments}"}
    for field, inside in [
        ({"content": "json", "content_args": {"string_delims": [["'", "'"]]}}, "{z:'a'}"),
        ({"content": "json", "transform_each": True, "transform": each}, f"[{OBJECT}]"),
        ({"content": "xml-inline", "content_args": pairs}, '<x>1</a><z>"a"</a>'),
        ({"content": "kv-lines", "content_args": {"merge_duplicates": True}}, "x: 1\nx: 2"),
    ]:
        fields = {"thinking": {"open": ["<think>"], "close": "</think>"}, "tool_calls": run | field}
        fields["content"] = {"close_pattern": "$", "join": " ", "content_args": {"strip": False}}
        template = {"start_anchor": "a", "fields": fields}
        yield seed(f"<think>Hm</think> So<run>probe:{inside}</run>", response_template=template)


def protocol():
    def text(kind, words):
        return [{"type": kind, "text": words}]

    stored = "0" * 24
    custom = {"type": "custom", "name": "now", "format": {"definition": "a"}}
    function = {"type": "function", "name": "f", "parameters": SCHEMAS[3], "strict": True}
    items = [
        {"role": "developer", "content": text("input_text", "Be brief.")},
        {"type": "item_reference", "id": f"msg_{stored}_1"},
        {"type": "reasoning", "summary": text("summary_text", "Hm")},
        {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{"},
        {"type": "custom_tool_call", "call_id": "2", "name": "now", "input": "a"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": [{"type": "input_image"}]},
        {"type": "function_call_output", "call_id": "3", "output": "12"},
    ]
    responses = {"input": items, "instructions": "a", "previous_response_id": f"resp_{stored}"}
    responses |= {"tools": [custom, {"type": "namespace", "name": "n", "tools": [function]}]}
    responses |= {"reasoning": {"effort": "low"}, "text": {"format": {"type": "json_object"}}}
    uses = [{"type": "tool_use", "id": id, "name": "now", "input": {"a": 10**20}} for id in "12"]
    result = {"type": "tool_result", "tool_use_id": "2", "content": "12", "is_error": True}
    turns = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, *uses]},
        {"role": "user", "content": [result, *text("text", "So?")]},
        {"role": "assistant", "content": "So"},
    ]
    messages = {"system": text("text", "a"), "messages": turns, "stop_sequences": ["a"]}
    messages |= {"tools": [{"name": "now", "input_schema": {}}], "tool_choice": {"type": "any"}}
    messages |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}
    calls = [{"id": id, "function": {"name": "now", "arguments": {}}} for id in "12"]
    chat = {
        "messages": [
            {"role": "tool", "content": [1]},
            {"role": "assistant", "content": "a", "reasoning": "b", "tool_calls": calls},
            {"role": "system", "content": ""},
        ],
        "tools": TOOLS[1:],
    }
    rollout = {"return_token_ids": True, "stop_token_ids": [1], "min_tokens": 1}
    bodies = [responses, messages, chat | rollout, chat | {"think": "low"}, responses, messages]
    bodies += [{"prompt": "a"}, {"tokens": [97]}, {"model": "small"}, {"name": "small:latest"}]
    for i, body in enumerate(bodies):
        for bits, stream in ("0", False), ("?", True):
            yield join(chr(ord("a") + i) + bits, body | {"stream": stream}, 'A "reply"')


# Each target, and the sources whose strings are its words.
TARGETS = {
    safetensors: ["checkpoint/safetensors.c"],
    config: ["model/**/*.c", "checkpoint/quantized/config.c"],
    checkpoint: ["checkpoint/quantized/*.c"],
    gguf: ["gguf/*.c", "tokenizer/from_gguf.c"],
    adapter: ["checkpoint/lora*.c"],
    tokenizer: ["tokenizer/*.c"],
    template: ["jinja/**/*.c"],
    program: ["ir/ops.h", "ir/text/parse*.c", "base/dtype.c"],
    manifest: ["ir/ops.h", "ir/symbols.c", "ir/text/manifest_*.c", "base/dtype.c"],
    schema: ["grammar/schema/read.c", "grammar/formats.c"],
    request: ["server/*/read.c", "server/messages.c", "server/params.c", "grammar/schema/read.c"],
    protocol: ["server/*/read.c", "server/messages.c", "server/params.c"],
    reply: ["reply/*.c", "constraints/arguments.c"],
}


def dictionary(patterns):
    """Each word alone, and as a member that can follow any brace or comma."""
    sources = [path.read_text() for pattern in patterns for path in ROOT.glob(f"src/{pattern}")]
    words = sorted(set(re.findall(r'"([\w$-]{2,40})"', "".join(sources), re.ASCII)))
    return "".join(f'"{word}"\n"\\"{word}\\": 1,"\n' for word in words)


if __name__ == "__main__":
    for target, patterns in TARGETS.items():
        folder = Path(sys.argv[1], target.__name__)
        folder.mkdir(parents=True, exist_ok=True)
        folder.with_suffix(".dict").write_text(dictionary(patterns))
        for i, seed in enumerate(target()):
            (folder / str(i)).write_bytes(seed)
