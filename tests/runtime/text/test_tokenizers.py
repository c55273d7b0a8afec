"""Tokenizers as checkpoints have them, against the tokenizers and sentencepiece libraries."""

import copy
import io
import json
import shutil

import httpx
import huggingface_hub
import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers

from stepgraph import SamplingParams, StructuredOutputsParams
from stepgraph.config import EngineConfig
from stepgraph.runtime.text.detokenizer import Detokenizer
from stepgraph.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import TEXT, tokenizer
from tests.engines import complete, greedy, run, sampled, small_llm
from tests.runtime.sampling.script import Script

SAMPLES = ["Hello there, café", " the  tide\n\n30 boats ", "🦩 ﬁne <unk> <|endoftext|>", "a</s> b"]


def load(folder):
    return Tokenizer.load(EngineConfig.from_arguments({"model": str(folder)}))


def save(folder, backend, tokenizer_class, model_type="llama", **config):
    backend.save(str(folder / "tokenizer.json"))
    save_configs(folder, tokenizer_class, model_type, **config)
    return folder


def save_configs(folder, tokenizer_class, model_type, **config):
    config |= {"tokenizer_class": tokenizer_class, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))


def byte_level():
    return copy.deepcopy(tokenizer().backend_tokenizer)


def with_digits_apart():
    backend = byte_level()
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), backend.pre_tokenizer]
    )
    return backend


def byte_fallback():
    """As Llama 2 has it. " elephant" is one token, and "elephant" is two."""
    pieces = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁elphant"]
    merges = [("▁", "e"), ("▁e", "l"), ("▁el", "e"), ("e", "l"), ("el", "e")]
    merges += [("p", "h"), ("ph", "a"), ("pha", "n"), ("phan", "t"), ("▁ele", "phant")]
    pieces += [left + right for left, right in merges]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.add_special_tokens(["<s>", "<unk>"])
    backend.add_special_tokens([tokenizers.AddedToken("</s>", normalized=True)])
    return backend


def unigram():
    backend = tokenizers.SentencePieceUnigramTokenizer()
    special = ["<s>", "</s>", "<unk>"]
    backend.train_from_iterator([TEXT], 80, False, special, unk_token="<unk>")
    return tokenizers.Tokenizer.from_str(backend.to_str())


@pytest.mark.parametrize(
    ("make", "tokenizer_class"),
    [
        (byte_level, "LlamaTokenizerFast"),
        (with_digits_apart, "GPT2Tokenizer"),
        (with_digits_apart, "Qwen2Tokenizer"),
        (byte_fallback, "LlamaTokenizer"),
        (byte_fallback, "GPT2TokenizerFast"),
        (unigram, "LlamaTokenizer"),
    ],
)
def test_ids_are_those_of_tokenizer_json_whatever_class_is_named(tmp_path, make, tokenizer_class):
    ours = load(save(tmp_path, make(), tokenizer_class))
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    expected = [theirs.encode(text).ids for text in SAMPLES]
    assert ours.encode(SAMPLES, add_special_tokens=True) == expected
    assert [ours.decode(ids, False) for ids in expected] == theirs.decode_batch(expected, False)
    assert len(ours.wrapped) == theirs.get_vocab_size()


def test_a_tekken_file_beside_the_usual_ones_changes_nothing(tmp_path, monkeypatch):
    """With mistral-common, transformers would choose that library's tokenizer."""
    mistral = pytest.importorskip("transformers.integrations.mistral.tokenizer")
    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: True)
    save(tmp_path, byte_level(), "LlamaTokenizerFast", model_type="mistral")
    (tmp_path / "tekken.json").write_text("{}")
    assert mistral.resolve_mistral_format(str(tmp_path))[0]
    expected = [byte_level().encode(text).ids for text in SAMPLES]
    assert load(tmp_path).encode(SAMPLES, add_special_tokens=True) == expected


@pytest.mark.parametrize(
    ("model_type", "training"),
    [
        ("llama", {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}),
        ("mistral", {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}),
        ("llama", {"add_dummy_prefix": False}),
        ("llama", {"model_type": "unigram"}),
    ],
)
def test_a_sentencepiece_model_alone_is_enough(tmp_path, model_type, training):
    sentencepiece = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.split(". ")),
        model_writer=model,
        vocab_size=360,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
        **{"model_type": "bpe"} | training,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    save_configs(tmp_path, "LlamaTokenizer", model_type, add_bos_token=True)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    texts = [*SAMPLES[:2], "🦩 ﬁne", TEXT]
    ours = load(tmp_path)
    assert ours.encode(texts, add_special_tokens=True) == theirs.encode(texts, add_bos=True)
    assert ours.decode(theirs.encode(SAMPLES[0]), True) == SAMPLES[0]


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_file_that_cannot_be_fetched_is_an_error(tiny, monkeypatch, file):
    def download(name, filename, **options):
        if filename == file:
            raise httpx.ReadTimeout("timed out")
        if not (tiny / filename).exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        return tiny / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ValueError, match=f"cannot get {file}"):
        load("someone/tiny")


def scripted(ids, **fields):
    return greedy(len(ids), extra_args={"script": ids}, **fields)


def ids_of(*pieces):
    return list(map(byte_fallback().token_to_id, pieces))


def bytes_of(text):
    return ids_of(*(f"<0x{byte:02X}>" for byte in text.encode()))


@pytest.fixture(scope="module")
def fallback_folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("byte-fallback")
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_fallback(), **special)
    wrapped.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def fallback_llm(fallback_folder):
    with small_llm(fallback_folder, logits_processors=[Script]) as llm:
        yield llm


def test_characters_of_byte_tokens_continue_a_prompt_of_them(fallback_llm):
    params = scripted(bytes_of("🦩🦩🦩"), logprobs=0)
    (output,) = run(fallback_llm, "🦩🦩", params)
    completion = output.outputs[0]
    assert byte_fallback().decode(output.prompt_token_ids + completion.token_ids) == "🦩" * 5
    assert completion.text == "🦩🦩🦩"
    assert list(fallback_llm.stream("🦩🦩", params)) == ["🦩"] * 3
    chosen = zip(completion.logprobs, completion.token_ids, strict=True)
    assert [entry[token].decoded_token for entry, token in chosen] == ["", "", "", "🦩"] * 3


def test_a_cut_character_spoils_no_other_and_stops_see_them(fallback_llm):
    cut = scripted(bytes_of("é🦩🦩")[:-2])
    assert complete(fallback_llm, "🦩🦩", cut).text == "é🦩\ufffd\ufffd"
    assert "".join(fallback_llm.stream("🦩🦩", cut)) == "é🦩\ufffd\ufffd"
    stopped = complete(
        fallback_llm, "🦩🦩", scripted(bytes_of("🦩é🦩é🦩é"), stop="🦩é", min_tokens=6)
    )
    assert (stopped.text, len(stopped.token_ids)) == ("🦩é", 12)


@pytest.fixture(scope="module")
def fallback_tokenizer(fallback_folder):
    return load(fallback_folder)


PIECES = [*map(bytes_of, "🦩é\ufffd"), bytes_of("🦩")[:2], ids_of("▁elephant"), ids_of("<s>") * 30]


@settings(max_examples=60)
@given(*[st.lists(st.sampled_from(range(len(PIECES))), min_size=1, max_size=20)] * 2)
def test_text_is_the_same_streamed_or_not(fallback_tokenizer, prompt, output):
    texts = ["🦩", "é", "\ufffd", "\ufffd\ufffd", " elephant", ""]
    prompt_token_ids = ids_of("a") + [token for index in prompt for token in PIECES[index]]
    ids = np.array(prompt_token_ids + [token for index in output for token in PIECES[index]])
    for ends in ([], range(len(prompt_token_ids) + 1, len(ids) + 1)):
        detokenizer = Detokenizer(fallback_tokenizer, SamplingParams(), len(prompt_token_ids))
        for end in ends:
            detokenizer.extend(ids[:end])
        detokenizer.close(ids, drop_last=False)
        assert detokenizer.text == "".join(texts[index] for index in output)


@pytest.mark.parametrize("pieces", [["▁elephant"], ["ele", "phant"]])
def test_a_bad_word_is_banned_bare_and_after_a_space(fallback_llm, pieces):
    script = ids_of("a", *pieces)
    assert "elephant" in complete(fallback_llm, "a", scripted(script)).text
    banned = complete(fallback_llm, "a", scripted(script, bad_words=["elephant"])).token_ids
    assert banned[:-1] == script[:-1]
    assert banned[-1] != script[-1]


def test_a_bad_word_whose_forms_differ_in_length_is_banned(llm):
    bare, spaced = tokenizer()(["told", " told"], add_special_tokens=False)["input_ids"]
    assert len(bare) > len(spaced) == 1
    bias = {spaced[0]: 100}
    assert complete(llm, "a", greedy(2, logit_bias=bias)).text == " told told"
    assert (
        spaced[0] not in complete(llm, "a", greedy(logit_bias=bias, bad_words=["told"])).token_ids
    )


def test_stops_and_bans_work_with_drafts_and_grammars(fallback_folder, fallback_llm):
    allowed = ids_of("ele", "phant", "▁elephant", "a")
    rules = {"bad_words": ["elephant"], "stop": "aele", "min_tokens": 12}
    grammar = StructuredOutputsParams(regex="(ele|phant| elephant|a){20}")
    params = [sampled(60, seed=seed, allowed_token_ids=allowed, **rules) for seed in range(4)]
    params.append(sampled(60, seed=0, allowed_token_ids=[*allowed, 1], structured_outputs=grammar))
    params[-1].bad_words = ["elephant"]
    drafts = {"method": "ngram", "prompt_lookup_min": 1, "back_off": False}
    with small_llm(fallback_folder, speculative_config=drafts) as llm:
        drafted = [output.outputs[0] for output in run(llm, ["a elephant"] * 5, params)]
    assert drafted == [
        output.outputs[0] for output in run(fallback_llm, ["a elephant"] * 5, params)
    ]
    assert any(completion.stop_reason == "aele" for completion in drafted)
    assert drafted[-1].finish_reason == "stop"
    for completion in drafted:
        assert "elephant" not in completion.text
        assert len(completion.token_ids) > 12


@pytest.fixture
def tokenized_lengths(monkeypatch):
    """The length of each text that goes to transformers."""
    lengths = []
    call = transformers.PreTrainedTokenizerBase.__call__

    def record(self, texts, **options):
        lengths.extend(map(len, texts))
        return call(self, texts, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "__call__", record)
    return lengths


def test_a_huge_prompt_is_refused_without_tokenizing_it(tiny, tokenized_lengths):
    text = TEXT * (30_000_000 // len(TEXT))
    longer = {"max_model_len": 131072, "hf_overrides": {"max_position_embeddings": 131072}}
    with small_llm(tiny, max_num_seqs=1, num_gpu_blocks_override=8200, **longer) as llm:
        with pytest.raises(ValueError, match="max_model_len=131072"):
            llm.generate(text)
        with pytest.raises(ValueError, match="max_model_len=131072"):
            llm.chat([{"role": "user", "content": text}])
    assert max(tokenized_lengths) < 100_000
    assert sum(tokenized_lengths) < 2_000_000


def test_every_prompt_that_fits_is_accepted(tmp_path):
    backend = byte_level()
    backend.add_tokens(["=" * 1000])
    ours = load(save(tmp_path, backend, "PreTrainedTokenizerFast"))
    for text in (("=" * 1000 + "é") * 1500, " village" * 20_000):
        length = len(backend.encode(text).ids)
        ours.check_length(text, length)
        with pytest.raises(ValueError, match="far more than"):
            ours.check_length(text, length // 2)


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_reads_only_the_end_that_it_keeps(tmp_path, tokenized_lengths, side):
    ours = load(save(tmp_path, byte_level(), "PreTrainedTokenizerFast", truncation_side=side))
    theirs = byte_level()
    theirs.enable_truncation(100, direction=side)
    (ids, short) = ours.encode_batch_fast([TEXT * 100_000, "tide"], 100)
    assert list(ids) == theirs.encode(TEXT * 10).ids
    assert list(short) == theirs.encode("tide").ids
    assert sum(tokenized_lengths) < 100_000
