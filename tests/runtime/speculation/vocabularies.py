"""A draft model with a vocabulary of its own, whose map to the target's is known as it is made."""

import json
import random

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.checkpoints import BOS, EOS, VOCAB_SIZE, edit_config, tokenizer

DRAFT_VOCAB_SIZE = 600


def _sentencepiece_names():
    """By the target's id. Above ASCII, the byte-level tokens become byte fallback's."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    target = tokenizer()
    names = {x: target.decode([x]).replace(" ", "▁") for x in range(len(target))}
    for byte, character in bytes_to_unicode().items():
        if byte >= 128:
            names[target.convert_tokens_to_ids(character)] = f"<0x{byte:02X}>"
    return names | {BOS: "<bos>", EOS: "<eos>"}


def give_another_vocabulary(folder):
    """SentencePiece's spelling in another order, with some tokens missing and some of its own.

    The model keeps its weights for each token. `to_draft.json` has what it should read for each of
    the target's, and `to_target.json` the target's id of each token that it may draft.
    """
    from transformers import PreTrainedTokenizerFast

    names = _sentencepiece_names()
    shared = {x: name for x, name in names.items() if not (260 < x < 390 and x % 5 == 0)}
    own = ["<unk>", *(f"▁draft{index}" for index in range(150))]
    order = [*shared.values(), *own]
    random.Random(0).shuffle(order)
    ids = {name: index for index, name in enumerate(order)}

    backend = Tokenizer(models.BPE(ids, [], unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    special = {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)

    def read_as(token):
        name = names.get(token, "<unk>")
        return ids[max((x for x in ids if name.endswith(x)), key=len)]

    to_target = {ids[name]: token for token, name in shared.items()}
    (folder / "to_draft.json").write_text(json.dumps([read_as(x) for x in range(VOCAB_SIZE)]))
    (folder / "to_target.json").write_text(json.dumps(list(to_target.items())))

    weights = load_file(folder / "model.safetensors")
    rows = torch.tensor([to_target.get(x, x % VOCAB_SIZE) for x in range(DRAFT_VOCAB_SIZE)])
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        weights[name] = weights[name][rows]
    save_file(weights, folder / "model.safetensors")
    edit_config(folder, vocab_size=DRAFT_VOCAB_SIZE)
    return folder


def expected_maps(folder):
    """The draft model's id for each of the target's, and the target's for each shared token."""
    to_draft = json.loads((folder / "to_draft.json").read_text())
    return to_draft, dict(json.loads((folder / "to_target.json").read_text()))
