"""Loading a tokenizer so that it gives the ids that its files describe.

transformers 5 takes only the vocabulary from a tokenizer's files, and the rest of the pipeline
from the class that `tokenizer_class` names. Many checkpoints name the class of another family.
"""

import importlib
import json
import os
from pathlib import Path
from typing import Any

from stepgraph.config.hub import HubAccess
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.pretrained import pretrained_arguments

_SPECIAL_TOKEN_FILES = ("special_tokens_map.json", "added_tokens.json")
_OPTIONAL_FILES: tuple[str, ...] = (*_SPECIAL_TOKEN_FILES, "chat_template.jinja")
_OTHER_VOCABULARY_FILES = (
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_PIPELINE = ("normalizer", "pre_tokenizer", "decoder")
_BPE_OPTIONS = (
    "unk_token",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "fuse_unk",
    "byte_fallback",
    "ignore_merges",
)
_ADVICE = "pass tokenizer=..., or skip_tokenizer_init=True and prompts of token ids"


def load_tokenizer(
    name: str, revision: str | None, trust_remote_code: bool, access: HubAccess
) -> Any:
    """A tokenizer of transformers, from a folder or the Hub."""
    try:
        checkpoint = Checkpoint(name, None if os.path.isdir(name) else revision, access)
        tokenizer = _load(checkpoint, trust_remote_code)
        if not tokenizer.chat_template:
            tokenizer.chat_template = _processor_template(checkpoint)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise ValueError(f"cannot load a tokenizer from {name!r} ({error}); {_ADVICE}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # what no files at all give
        raise ValueError(f"{name!r} has no tokenizer files; {_ADVICE}")
    tokenizer.name_or_path = name  # it may have been read from a folder of the hub's cache
    return tokenizer


def fetch_files(checkpoint: Checkpoint) -> dict[str, Path | None]:
    """Fetch first: transformers takes a file that it cannot fetch for one that does not exist."""
    found = {file: checkpoint.find(file) for file in ("tokenizer_config.json", "tokenizer.json")}
    other_files = _OPTIONAL_FILES
    if found["tokenizer.json"] is None:
        other_files += _OTHER_VOCABULARY_FILES
    required = True
    if not checkpoint.folder:
        from huggingface_hub import constants

        # Few checkpoints have these, so a cache that is used offline need not know of each.
        required = not constants.HF_HUB_OFFLINE
    return found | {file: checkpoint.find(file, required) for file in other_files}


def _processor_template(checkpoint: Checkpoint) -> str | None:
    """A multimodal checkpoint may have no other, and as a text model it gets no processor."""
    if not checkpoint.find("chat_template.json", required_offline=False):
        return None
    template = checkpoint.read_json("chat_template.json").get("chat_template")
    return template if isinstance(template, str) else None


def _load(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer  # takes seconds, so only when text is needed

    found = fetch_files(checkpoint)
    config = checkpoint.read_json("tokenizer_config.json") or {}
    tokenizer_file = found["tokenizer.json"]

    source, options = pretrained_arguments(checkpoint)
    options |= {
        "trust_remote_code": trust_remote_code,
        "mistral_format": False,  # mistral-common's tokenizer has another interface
    }
    tokenizer = AutoTokenizer.from_pretrained(source, **options)
    is_remote_code = not type(tokenizer).__module__.startswith("transformers.")
    if is_remote_code or not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer

    is_generic = type(tokenizer).__name__ == "TokenizersBackend"
    if tokenizer_file is None:
        model_file = found["tokenizer.model"]
        if model_file and (is_generic or type(tokenizer).__name__ == "LlamaTokenizer"):
            _follow_sentencepiece(tokenizer.backend_tokenizer, model_file, config)
    elif not is_generic:  # the generic class reads all of tokenizer.json
        description = _read_without_vocabulary(tokenizer_file)
        present = [file for file in _SPECIAL_TOKEN_FILES if found[file]]
        settings = [config, *map(checkpoint.read_json, present)]
        if invented := _invented_special_tokens(tokenizer, description, settings):
            tokenizer = AutoTokenizer.from_pretrained(source, **options, **dict.fromkeys(invented))
        _follow_tokenizer_file(tokenizer.backend_tokenizer, tokenizer_file, description, config)
    return tokenizer


def _read_without_vocabulary(path: Path) -> dict[str, Any]:
    """The vocabulary takes long to parse, and the tokenizers library writes it last."""
    content = path.read_bytes()
    head = content.partition(b'"vocab":')[0]
    try:
        description = json.loads(head + b'"vocab": null}}')
        if description.keys() >= {"added_tokens", *_PIPELINE} and "type" in description["model"]:
            return description
    except (ValueError, KeyError):
        pass  # another program wrote the file, in another order
    return json.loads(content)


def _invented_special_tokens(
    tokenizer: Any, description: dict[str, Any], settings: list[dict[str, Any]]
) -> list[str]:
    """Names such as "unk_token" for which the class added a default that no file has."""
    in_files = {token["content"] for token in description.get("added_tokens", ())}
    model = tokenizer.backend_tokenizer.model
    return [
        name
        for name, token in tokenizer.special_tokens_map.items()
        if isinstance(token, str)
        and token not in in_files
        and model.token_to_id(token) is None
        and not any(name in fields or token in fields for fields in settings)
    ]


def _follow_tokenizer_file(
    backend: Any, path: Path, description: dict[str, Any], config: dict[str, Any]
) -> None:
    import tokenizers

    model = description["model"]
    kind = model.get("type") or ("BPE" if "merges" in model else type(backend.model).__name__)
    same_kind = kind == type(backend.model).__name__
    if same_kind and kind != "BPE":
        # The classes of BERT, XLM-R and T5 serve one family each. They apply settings such as
        # do_lower_case, and sentence-transformers uses them as they are.
        return
    same_model = same_kind and all(
        (model.get(option) or None) == (getattr(backend.model, option) or None)
        for option in _BPE_OPTIONS
    )
    if not same_model:
        backend.model = tokenizers.Tokenizer.from_file(str(path)).model

    stages = {stage: description.get(stage) for stage in _PIPELINE}
    empty_model = {"type": "BPE", "vocab": {}, "merges": []}
    pipeline = tokenizers.Tokenizer.from_str(json.dumps(stages | {"model": empty_model}))
    both_byte_level = all(
        isinstance(each.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel)
        for each in (backend, pipeline)
    )
    if both_byte_level and config.get("add_prefix_space") is not None:
        pipeline.pre_tokenizer.add_prefix_space = config["add_prefix_space"]
    _set_pipeline(backend, pipeline.normalizer, pipeline.pre_tokenizer, pipeline.decoder)


def _follow_sentencepiece(backend: Any, path: Path, config: dict[str, Any]) -> None:
    """transformers' conversion leaves out the model's normalization and its leading space."""
    from google.protobuf.message import DecodeError
    from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

    messages = importlib.import_module("sentencepiece.sentencepiece_model_pb2")  # has no types
    try:
        proto = messages.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        return  # a tiktoken file of the same name, which transformers has read as one
    trainer = proto.trainer_spec
    if trainer.model_type == trainer.UNIGRAM and not isinstance(backend.model, models.Unigram):
        pieces = [(piece.piece, piece.score) for piece in proto.pieces]
        backend.model = models.Unigram(pieces, trainer.unk_id, trainer.byte_fallback)
    elif isinstance(backend.model, models.BPE):
        backend.model.unk_token = trainer.unk_piece
        backend.model.byte_fallback = trainer.byte_fallback

    normalizing: list[Any] = []
    if charsmap := proto.normalizer_spec.precompiled_charsmap:
        normalizing.append(normalizers.Precompiled(charsmap))
    if proto.normalizer_spec.remove_extra_whitespaces:
        normalizing.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]

    prepend_scheme = "never"
    if proto.normalizer_spec.add_dummy_prefix and config.get("add_prefix_space") is not False:
        decoding.append(decoders.Strip(" ", left=1))
        if config.get("legacy") is False:  # no space after a special token
            prepend_scheme = "first"
        else:
            normalizing.append(normalizers.Prepend("▁"))
    _set_pipeline(
        backend,
        normalizers.Sequence(normalizing),
        pre_tokenizers.Metaspace("▁", prepend_scheme, split=False),
        decoders.Sequence(decoding),
    )


def _set_pipeline(backend: Any, normalizer: Any, pre_tokenizer: Any, decoder: Any) -> None:
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizer
    backend.decoder = decoder
    # Added tokens are matched in their normalized form, which adding them again refreshes.
    added = backend.get_added_tokens_decoder().values()
    if normalized := [token for token in added if token.normalized]:
        backend.add_tokens(normalized)
