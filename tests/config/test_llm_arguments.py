"""`LLM`'s signature, its help and the fields of `EngineConfig` say the same."""

import dataclasses
import inspect
import os
import pydoc
import re
import types
import typing
from collections.abc import Mapping, Sequence

import pytest
import torch

from stepgraph import LLM, LogitsProcessor
from stepgraph.config import EngineConfig
from stepgraph.config.fields import declarations

FIELDS = declarations(EngineConfig)
PARAMETERS = inspect.signature(LLM).parameters
OTHER_FORMS = {
    "model": {os.PathLike[str]},
    "tokenizer": {os.PathLike[str]},
    "generation_config": {os.PathLike[str]},
    "download_dir": {os.PathLike[str]},
    "chat_template": {os.PathLike[str]},
    "dtype": {torch.dtype},
    "compilation_config": {Mapping[str, typing.Any], int},
    "reasoning_config": {Mapping[str, typing.Any]},
    "speculative_config": {Mapping[str, typing.Any]},
    "kv_transfer_config": {Mapping[str, typing.Any]},
    "eplb_config": {Mapping[str, typing.Any]},
}
"""What a field's check takes besides the type that it stores."""


def alternatives(annotation):
    """The members of a union but None, with a dict as any mapping and a list as any sequence."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    found = set()
    for member in typing.get_args(annotation) if is_union else [annotation]:
        general = {dict: Mapping, list: Sequence}.get(typing.get_origin(member))
        found.add(general[typing.get_args(member)] if general else member)
    return found - {types.NoneType}


def test_the_signature_names_every_field_in_order():
    names = [field.name for field in dataclasses.fields(EngineConfig)]
    names.remove("without_effect")  # it is no argument
    assert list(PARAMETERS) == [*names, "unknown"]
    assert [field.name for field in FIELDS] == names  # each has a check and a description


def test_the_signature_leaves_the_defaults_to_the_fields():
    for field in FIELDS[1:]:
        parameter = PARAMETERS[field.name]
        assert parameter.kind is parameter.KEYWORD_ONLY
        assert parameter.default is None
        assert types.NoneType in typing.get_args(parameter.annotation)


def test_the_signature_has_the_types_of_the_fields():
    for field in FIELDS:
        expected = alternatives(field.type) | OTHER_FORMS.get(field.name, set())
        if field.name == "logits_processors":  # config/ cannot import the class
            expected = {Sequence[type[LogitsProcessor] | str]}
        assert alternatives(PARAMETERS[field.name].annotation) == expected, field.name


def test_help_explains_every_argument():
    entries = re.findall(r"^    (\w+).*\n        (.+)$", LLM.__doc__, re.MULTILINE)
    assert entries == [(field.name, field.description) for field in FIELDS]
    shown = pydoc.render_doc(LLM, renderer=pydoc.plaintext)
    assert all(field.description in shown for field in FIELDS)
    assert "block_size (default 16)" in shown


def test_help_explains_every_public_method():
    for name, method in inspect.getmembers(LLM, inspect.isfunction):
        if not name.startswith("_"):
            words = set(re.findall(r"\w+", method.__doc__))
            assert set(inspect.signature(method).parameters) - {"self"} <= words, name


def test_every_argument_reaches_the_config(monkeypatch):
    seen = {}

    def record(arguments):
        seen.update(arguments)
        raise InterruptedError

    monkeypatch.setattr(EngineConfig, "from_arguments", record)
    given = {field.name: object() for field in FIELDS}
    with pytest.raises(InterruptedError):
        LLM(**given)
    assert seen == given


@pytest.mark.parametrize("value", [8, None])
def test_an_unknown_argument_names_the_nearest(value):
    message = "unknown argument 'max_num_seq'; the nearest known one is 'max_num_seqs'"
    with pytest.raises(TypeError, match=message):
        LLM("unread", max_num_seq=value)


def test_the_model_is_required():
    with pytest.raises(ValueError, match="model must be a name or a path, not None"):
        LLM(None)
