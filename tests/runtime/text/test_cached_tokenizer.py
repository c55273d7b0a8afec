"""The tokenizer that a warm start takes from the cache, against transformers' own."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import transformers

from stepgraph.compile.cache import CompileCache
from stepgraph.config import EngineConfig
from stepgraph.runtime.text import tokenizer_cache
from stepgraph.runtime.text.cached_tokenizer import CachedTokenizer
from stepgraph.runtime.text.chat.renderer import ChatRenderer
from stepgraph.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import tokenizer
from tests.engines import greedy, small_llm
from tests.runtime.text.test_tokenizers import (
    SAMPLES,
    byte_fallback,
    byte_level,
    save,
    unigram,
    with_digits_apart,
)

CHAT = [{"role": "user", "content": "Is <b> & é bold?"}, {"role": "assistant", "content": "It"}]
TOOL = {"type": "function", "function": {"name": "tide", "description": "<é>", "parameters": {}}}


@pytest.fixture(autouse=True)
def transformers_is_not_imported(monkeypatch):
    monkeypatch.setattr(tokenizer_cache, "_AUTO_TOKENIZER", "no such module")


@pytest.fixture
def load(tmp_path_factory):
    cache = CompileCache(tmp_path_factory.mktemp("cache"))
    assert cache.open()

    def load(folder):
        return Tokenizer.load(EngineConfig.from_arguments({"model": str(folder)}), cache)

    load.cache = cache
    return load


@pytest.fixture
def folder(tmp_path):
    tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def both(load, folder):
    theirs, ours = load(folder), load(folder)
    assert isinstance(ours.wrapped, CachedTokenizer)
    assert not isinstance(theirs.wrapped, CachedTokenizer)
    return ours, theirs


def behaviour(of):
    ids = of.encode(SAMPLES, True)
    return [
        ids,
        of.encode(SAMPLES, False),
        of.encode(SAMPLES, True, max_tokens=4),
        of.encode(SAMPLES, True),
        list(map(list, of.encode_batch_fast(SAMPLES, 5))),
        [of.decode(each[:-1], skips) for each in ids for skips in (False, True)],
        [of.special_tokens, of.added_tokens, len(of.wrapped), of.wrapped.eos_token_id],
        of.tokens_that_may_write("é").tolist(),
    ]


@pytest.mark.parametrize(
    ("make", "tokenizer_class", "config"),
    [
        (byte_level, "LlamaTokenizerFast", {"add_bos_token": False, "truncation_side": "left"}),
        (with_digits_apart, "GPT2Tokenizer", {"add_prefix_space": True}),
        (with_digits_apart, "Qwen2Tokenizer", {"split_special_tokens": True}),
        (byte_fallback, "LlamaTokenizer", {"add_eos_token": True, "pad_token": "<new>"}),
        (unigram, "LlamaTokenizer", {}),
        (byte_level, "PreTrainedTokenizerFast", {"extra_special_tokens": {"image_token": "<i>"}}),
    ],
)
def test_it_encodes_and_decodes_alike(load, tmp_path, make, tokenizer_class, config):
    backend = make()
    backend.enable_padding(length=40)
    backend.enable_truncation(3)
    ours, theirs = both(load, save(tmp_path, backend, tokenizer_class, **config))
    assert behaviour(ours) == behaviour(theirs)


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_published_tokenizers(load, name):
    ours, theirs = both(load, name)
    assert behaviour(ours) == behaviour(theirs)


def rendered(of, template, messages, **options):
    try:
        return ChatRenderer(of, 4096, None, None).render_one(
            messages, {"chat_template": template, **options}
        )
    except ValueError as error:
        return str(error)


def tide(port: str):
    """The next high tide.

    Args:
        port: Its name.
    """


ALL = "{% for m in messages %}\n  {{ m.content }}{% if x %}{% break %}{% endif %}\n{% endfor %}"


@pytest.mark.parametrize(
    ("template", "options", "needs_transformers"),
    [
        (None, {}, False),
        (ALL + "{{ bos_token }}{{ documents }}{{ strftime_now('%Y') }}", {}, False),
        (ALL + "{{ tools | tojson }}{{ tools | tojson(indent=1) }}", {"tools": [TOOL]}, False),
        (ALL + "{{ eos_token }}{{ mood }}", {"eos_token": "!", "mood": "calm"}, False),
        (ALL + "{{ raise_exception('no') }}", {}, False),
        (ALL + "{{ messages.pop() }}", {}, False),
        (ALL + "{{ tools | tojson }}", {"tools": [tide]}, True),
        (ALL + "{% generation %}x{% endgeneration %}", {}, True),
        (ALL + "{{ padding }}", {"padding": True}, True),
        (ALL + "{% if %}", {}, True),
        (None, {"continue_final_message": True, "add_generation_prompt": False}, True),
    ],
)
def test_chats_render_alike(load, folder, template, options, needs_transformers):
    ours, theirs = both(load, folder)
    assert rendered(ours, template, CHAT, **options) == rendered(theirs, template, CHAT, **options)
    assert ("original" in vars(ours.wrapped)) == needs_transformers


@pytest.mark.slow
def test_published_templates_render_alike(load, folder):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("needs trl, which ships the templates of many models")
    ours, theirs = both(load, folder)
    templates = [x.read_text() for x in Path(trl.origin).parent.glob("chat_templates/*.jinja")]
    assert templates
    for template in templates:
        for options in ({}, {"tools": [TOOL]}, {"enable_thinking": False}):
            arguments = template, CHAT[:1]
            assert rendered(ours, *arguments, **options) == rendered(theirs, *arguments, **options)


def test_a_changed_file_is_a_miss(load, folder):
    both(load, folder)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert both(load, folder)[0].wrapped.chat_template == "{{ messages }}"
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<s>"}))
    ours, theirs = both(load, folder)
    assert behaviour(ours) == behaviour(theirs)


def test_a_class_that_does_more_than_its_backend_is_not_cached(load, tmp_path):
    folder = save(tmp_path, byte_fallback(), "CodeLlamaTokenizer")
    assert isinstance([load(folder), load(folder)][1].wrapped, transformers.CodeLlamaTokenizer)


def test_a_damaged_entry_is_rebuilt(load, folder, caplog):
    load(folder)
    (entry,) = load.cache.tokenizers.paths()
    entry.write_bytes(entry.read_bytes().replace(b"think", b"thunk"))
    both(load, folder)
    assert caplog.text.count("rebuilding the damaged") == 1


def test_get_tokenizer_outlives_the_files_and_its_changes_take_effect(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    small_llm(model).close()
    with small_llm(model) as llm:
        assert isinstance(llm.executor.tokenizer().wrapped, CachedTokenizer)
        (before,) = llm.chat(CHAT, greedy(1), use_tqdm=False)
        shutil.rmtree(model)
        theirs = llm.get_tokenizer()
        assert isinstance(theirs, transformers.PreTrainedTokenizerBase)
        assert theirs.encode(before.prompt, add_special_tokens=False) == before.prompt_token_ids
        theirs.chat_template = ALL
        assert "[user]" not in llm.chat(CHAT, greedy(1), use_tqdm=False)[0].prompt
