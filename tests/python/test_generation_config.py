"""The keys of generation_config.json, against transformers' generate()."""

import math
import shutil

import fata
import pytest
import torch
from fata_cli import Fata
from libfata import LENGTH, STOP, Ask, FataError, Model, Tokenizer
from model_cases import SMALL, Case, write_byte_tokenizer, write_checkpoint, write_json
from puppet import cue, write_puppet
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

PROMPT = [9, 40, 41, 9, 40]
END = 2
COUNT = 24
# These far outweigh the model's own logits, so that no reply turns on rounding.
FAVOURED = [
    [[token], 900.0 - 30 * place] for place, token in enumerate([9, 40, 41, *range(50, 70)])
]
EAGER = [[[END], 2000.0], *FAVOURED]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    case = Case(SMALL | {"eos_token_id": END}, torch.float32)
    return write_checkpoint(tmp_path_factory.mktemp("model"), case)


@pytest.fixture
def write(source, tmp_path):
    def with_settings(**settings):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
        write_json(tmp_path, "generation_config.json", {"eos_token_id": END} | settings)
        return tmp_path

    return with_settings


def transformers_reply(folder, prompt, **options):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


APPLIED = [
    {"suppress_tokens": [9, 41, 100000, -1]},
    {"begin_suppress_tokens": [9]},
    {"bad_words_ids": [[9, 9], [41], [9, 40, 9]]},
    {"bad_words_ids": [[END], [9]], "sequence_bias": EAGER, "min_new_tokens": 2},
    {"sequence_bias": [*FAVOURED, [[9], 1.0], [[40, 40, 55], 800.0], [[55, 40], -math.inf]]},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2},
    {"no_repeat_ngram_size": 3, "repetition_penalty": 1.02},
    {"min_new_tokens": 7, "sequence_bias": EAGER},
    {"min_length": 11, "sequence_bias": EAGER},
    {"min_length": 20, "min_new_tokens": 3, "sequence_bias": EAGER},
    {"max_new_tokens": 6, "max_length": 7},
    {"max_new_tokens": None, "max_length": 20},
    {"forced_eos_token_id": END},
    {"forced_bos_token_id": 7, "begin_suppress_tokens": [9]},
]


@pytest.mark.parametrize("settings", APPLIED, ids=lambda settings: "+".join(settings))
def test_a_key_is_applied_as_transformers_does(open_model, write, settings):
    folder = write(**{"sequence_bias": FAVOURED, "max_new_tokens": COUNT} | settings)
    prompts = [PROMPT, [5], [9] * 12]
    expected = [transformers_reply(folder, prompt) for prompt in prompts]
    assert expected != [[9] * COUNT] * 3
    with open_model(folder, threads=1) as model:
        for options in {}, {"speculate": True}, {"sampling": {"temperature": 0.1, "top_k": 1}}:
            replies = model.batch([Ask(prompt, **options) for prompt in prompts])
            assert [reply.tokens for reply in replies] == expected


def test_a_null_end_id_overrides_the_configs(library, write):
    folder = write(eos_token_id=None, sequence_bias=EAGER, max_new_tokens=3)
    with Model(library, folder, threads=1) as model:
        assert model.generate(PROMPT).tokens == transformers_reply(folder, PROMPT) == [END] * 3
    with Model(library, write(eos_token_id=7, sequence_bias=EAGER), threads=1) as model:
        assert model.generate(PROMPT, 3).tokens == [END]


def test_a_request_outranks_the_lengths(library, write):
    settings = {"sequence_bias": EAGER, "min_new_tokens": 9, "max_length": len(PROMPT)}
    with Model(library, write(**settings, forced_eos_token_id=END), threads=1) as model:
        cut = model.generate(PROMPT, 3)
        assert (cut.tokens, cut.finish) == ([9, 9, END], LENGTH)
        assert model.generate(PROMPT, 3, ignore_eos=True).tokens == [END] * 3
        with pytest.raises(FataError, match="has 5 tokens, but max_length .* is 5"):
            model.generate(PROMPT)


def test_min_tokens_and_stop_tokens_act_as_in_transformers(open_model, write):
    folder = write(sequence_bias=EAGER, min_new_tokens=5, no_repeat_ngram_size=1)
    cases = [(least, stops) for least in (1, 3, 9) for stops in ((), (50,), (51, 53, 70))]
    with open_model(folder, threads=1) as model:
        replies = model.batch([Ask(PROMPT, COUNT, min_tokens=n, stop_tokens=s) for n, s in cases])
        for (least, stops), reply in zip(cases, replies, strict=True):
            options = {"min_new_tokens": least, "eos_token_id": [END, *stops]}
            expected = transformers_reply(folder, PROMPT, max_new_tokens=COUNT, **options)
            assert (reply.tokens, reply.finish) == (expected, STOP)
        reply = model.generate(PROMPT, COUNT, ignore_eos=True, min_tokens=1, stop_tokens=(51,))
        assert (reply.tokens, reply.finish) == ([END, 50, 51], STOP)


def test_the_stop_options_on_text(library, tmp_path):
    folder = write_puppet(tmp_path, "", {"s": "One. Two."})
    write_json(folder, "generation_config.json", {"max_new_tokens": 1})
    with Model(library, folder, threads=1) as model, Tokenizer(library, folder) as tokenizer:
        prompt = tokenizer.encode(cue("s"))

        def reply(*arguments, **options):
            whole = model.generate(prompt, *arguments, tokenizer=tokenizer, **options)
            return whole.text.decode(), whole.request.matched_stop

        tokens = model.generate(prompt, 20, tokenizer=tokenizer).tokens
        assert reply(20, stop_tokens=(tokens[0],)) == ("", -1)
        assert reply(20, stops=(b"x", b".", b"e.")) == ("On", 2)
        assert reply(20, stops=(b"O",), min_tokens=1) == ("One. Two.", -1)
        assert len(model.generate(prompt, min_tokens=3).tokens) == 3
        for options, message in [
            ({"min_tokens": -1}, "min_tokens is -1"),
            ({"min_tokens": 21}, "min_tokens is 21, but max_tokens is 20"),
            ({"stop_tokens": (10**6,)}, "a stop token is 1000000, but the vocabulary"),
        ]:
            with pytest.raises(FataError, match=message):
                reply(20, **options)


def test_evicted_requests_keep_their_bans(library, write):
    folder = write(no_repeat_ngram_size=2, min_new_tokens=100, begin_suppress_tokens=[9])
    asks = [Ask([5 + i] * 30, 120) for i in range(24)]
    with Model(library, folder, threads=1, kv_tokens=150) as model:
        assert model.batch(asks) == [model.batch([ask])[0] for ask in asks]


REFUSED = {
    "num_beams": 4,
    "constraints": [],
    "force_words_ids": [[5]],
    "num_return_sequences": 2,
    "dola_layers": "high",
    "penalty_alpha": 0.6,
    "guidance_scale": 1.5,
    "encoder_repetition_penalty": 1.2,
    "encoder_no_repeat_ngram_size": 2,
    "exponential_decay_length_penalty": [5, 1.1],
    "max_time": 3.0,
    "token_healing": True,
    "watermarking_config": {"bias": 2.0},
    "cache_implementation": "quantized",
    "is_assistant": True,
    "assistant_ensemble_weight": 0.5,
    "forced_eos_token_id": [2, 3],
}
CUTOFFS = {"typical_p": 0.5, "epsilon_cutoff": 0.01, "eta_cutoff": 0.01, "top_h": 0.4}
MALFORMED = {
    "stop_strings": [""],
    "bad_words_ids": [5],
    "sequence_bias": [[[5], "much"]],
    "suppress_tokens": ["a"],
    "no_repeat_ngram_size": -1,
    "max_new_tokens": "9",
}
WITHOUT_EFFECT = """
    early_stopping length_penalty num_beam_groups diversity_penalty low_memory use_cache
    cache_config max_cache_len renormalize_logits remove_invalid_values output_attentions
    output_hidden_states output_scores output_logits return_dict_in_generate pad_token_id
    bos_token_id decoder_start_token_id num_assistant_tokens num_assistant_tokens_schedule
    assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size
    assistant_early_exit assistant_lookbehind target_lookbehind use_mtp speculation_type
    compile_config disable_compile continuous_batching_config prefill_chunk_size
    transformers_version
"""


def test_every_key_of_transformers_is_accounted_for():
    sampling = "do_sample", "temperature", "top_k", "top_p", "min_p", "eos_token_id"
    known = {*REFUSED, *CUTOFFS, *MALFORMED, *WITHOUT_EFFECT.split(), *sampling}.union(*APPLIED)
    assert {key for key in vars(GenerationConfig()) if not key.startswith("_")} <= known


def test_other_keys_are_refused_by_name(library, write):
    for key, value in (REFUSED | MALFORMED | CUTOFFS).items():
        with pytest.raises(FataError, match=rf"generation_config\.json: {key} "):
            Model(library, write(**{key: value}, do_sample=key in CUTOFFS))


def test_a_cutoff_is_refused_only_where_it_acts(library, write):
    with Model(library, write(typical_p=0.5), threads=1) as model:
        assert len(model.generate(PROMPT, 2).tokens) == 2
        with pytest.raises(FataError, match="typical_p"):
            model.generate(PROMPT, 2, sampling={"temperature": 1})


def test_neutral_values_change_nothing(library, source, write):
    defaults = GenerationConfig._get_default_generation_params()
    with Model(library, source, threads=1) as model:
        expected = model.generate(PROMPT, ignore_eos=True, max_tokens=COUNT).tokens
    more = {"guidance_scale": 1, "penalty_alpha": 0.0, "length_penalty": 2, "suppress_tokens": []}
    with Model(library, write(**defaults | more), threads=1) as model:
        assert model.generate(PROMPT, ignore_eos=True, max_tokens=COUNT).tokens == expected


def test_an_older_model_has_the_keys_in_its_config(library, write):
    folder = write()
    settings = {"sequence_bias": FAVOURED, "suppress_tokens": [9], "max_length": 20}
    write_json(folder, "config.json", SMALL | settings)
    with Model(library, folder, threads=1) as model:
        assert model.generate(PROMPT, 3).tokens == transformers_reply(
            folder, PROMPT, max_new_tokens=3
        )
    (folder / "generation_config.json").unlink()
    with Model(library, folder, threads=1, max_context=40) as model:
        assert model.generate(PROMPT).tokens == [40] * 35


def test_sampling_has_no_hidden_top_k(library, write):
    with Model(library, write(do_sample=True, temperature=50.0), threads=1) as model:
        sampling = {"temperature": 50, "top_k": model.info.sampling.contents.top_k}
        replies = model.batch([Ask([5], 1, sampling=sampling | {"seed": i}) for i in range(200)])
    assert len({reply.tokens[0] for reply in replies}) > 100


@pytest.mark.parametrize(
    ("stops", "text"),
    [
        (".", "One."),
        (["wo", "never"], "One. Two"),
        ([cue("s") + "On"], "On"),
        (["Three"], "One. Two."),
    ],
)
def test_stop_strings_stay_in_the_text(library, tmp_path, stops, text):
    folder = write_puppet(tmp_path, "", {"s": "One. Two."})
    write_json(folder, "generation_config.json", {"stop_strings": stops})
    with Model(library, folder, threads=1) as model, Tokenizer(library, folder) as tokenizer:
        prompt = tokenizer.encode(cue("s"))

        def reply(*arguments, **options):
            whole = model.generate(prompt, *arguments, tokenizer=tokenizer, **options)
            return whole.text.decode(), whole.finish

        assert reply() == reply(stops=(b". Twx",)) == (text, STOP)
        assert reply(stops_apply=lambda _: False) == (text, STOP)
        assert reply(stops=(b"n",)) == ("O", STOP)
        assert reply(2, ignore_eos=True) == ("One. Two.", LENGTH)
        with pytest.raises(FataError, match="stop_strings .* need a tokenizer"):
            model.generate(prompt)


def test_the_command_and_the_package_stop_where_transformers_does(build_dir, write):
    folder = write()
    ids = write_byte_tokenizer(folder, end_id=END).encode("abcdefgh").ids
    favoured = [[[token], 900.0 - 30 * place] for place, token in enumerate(ids)]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for stop, text in ("de", "abcde"), ("xa", "a"):
        write(sequence_bias=favoured, no_repeat_ngram_size=1, stop_strings=[stop], max_new_tokens=8)
        with fata.LLM(folder, device="cpu", threads=1) as llm:
            reply = llm.generate("x", temperature=0, stop="never", logit_bias={5: 1})
        expected = transformers_reply(folder, reply.prompt_tokens, tokenizer=tokenizer)
        assert (reply.tokens, reply.text) == (expected, text)
        words = "run", folder, "--device=cpu", "--threads=1", "--raw", "-p", "x", "--json"
        assert Fata(build_dir).json(*words)["text"] == text
