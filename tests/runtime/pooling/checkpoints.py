"""Small seeded classifiers and retrievers, and what their own libraries compute with them."""

import copy
import functools
import json
import string

import numpy as np
import torch
import transformers

from tests.checkpoints import EOS, TEXT, VOCAB_SIZE, randomized, tokenizer
from tests.engines import small_llm

SIZES = {
    "vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3,
    "num_attention_heads": 4, "max_position_embeddings": 256, "bos_token_id": 0,
    "eos_token_id": EOS, "pad_token_id": EOS,
}  # fmt: skip
OWN_FIELDS = {
    "distilbert": {"hidden_dim": 96},
    "modernbert": {"local_attention": 20, "cls_token_id": 2, "sep_token_id": 3},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 32},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 32, "sliding_window": 20},
    "gemma3_text": {"num_key_value_heads": 2, "head_dim": 32, "sliding_window": 20},
    **{family: {"num_key_value_heads": 2} for family in ("qwen2", "llama", "phi3")},
}
ENCODERS = ("bert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta")
TEXTS = [TEXT[start : start + n] for start, n in enumerate((1, 40, 170, 9, 300, 80))]
QUERIES = ["Who kept a clock?", TEXT, "tide", TEXT[:150], "", "Marta's boats, and the ferry"]
PAIR_TEMPLATE = (
    "<s>Judge this.\n"
    "{% for m in messages if m.role == 'system' %}Task: {{ m.content }}\n{% endfor %}"
    "{% if instruction %}Task: {{ instruction }}\n{% endif %}"
    "Query: {{ (messages | selectattr('role', 'eq', 'query') | first).content }}\n"
    "Document: {{ (messages | selectattr('role', 'eq', 'document') | first).content }}</s>Verdict:"
)


@functools.cache
def _word_pieces():
    words = sorted({word.strip(string.punctuation) for word in TEXT.lower().split()})
    characters = [*string.ascii_lowercase, *string.digits, *string.punctuation]
    special = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "[unused0]", "[unused1]"]
    entries = dict.fromkeys([*special, *characters, *(f"##{x}" for x in characters), *words[::2]])
    return {entry: index for index, entry in enumerate(entries)}


def tokenizer_for(family, template=None):
    """An encoder's has token types only for BERT, as the published ones do."""
    if family in ENCODERS:
        names = ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"]
        return transformers.BertTokenizer(
            dict(_word_pieces()), model_max_length=100, model_input_names=names
        )
    own = copy.deepcopy(tokenizer())
    own.pad_token, own.chat_template, own.model_max_length = own.eos_token, template, 100
    return own


def save_model(family, folder, head="", seed=0, template=None, **fields):
    """`head` is the end of the name of an Auto class, such as "ForTokenClassification"."""
    config = transformers.AutoConfig.for_model(
        family, **SIZES | OWN_FIELDS.get(family, {}) | fields
    )
    model = randomized(getattr(transformers, f"AutoModel{head}").from_config(config), seed)
    for part in (model, tokenizer_for(family, template)):
        part.save_pretrained(folder)
    return folder


def save_modules(library_class, family, folder, make_modules, seed=0, **saving):
    """A model of sentence-transformers. `make_modules` gets a folder with the backbone."""
    torch.manual_seed(seed)
    bare = save_model(family, folder / "bare", seed=seed)
    model = library_class(modules=make_modules(str(bare)), device="cpu", **saving)
    for module in list(model)[1:]:
        randomized(module, seed)
    model.save(str(folder), create_model_card=False)
    return folder


def save_stanford_colbert(folder, **metadata):
    from safetensors.torch import save_file

    save_model("bert", folder)
    backbone = transformers.AutoModel.from_pretrained(folder)
    weights = {f"bert.{name}": x for name, x in backbone.state_dict().items()}
    weights["linear.weight"] = torch.randn(24, 64, generator=torch.Generator().manual_seed(0))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["HF_ColBERT"]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "artifact.metadata").write_text(json.dumps({"dim": 24} | metadata))
    return folder


def pooling_llm(folder, **arguments):
    """A decoder's prompts are cut into chunks, unless it is told otherwise."""
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    usual = {"max_model_len": None, "max_num_batched_tokens": 256 if model_type in ENCODERS else 24}
    return small_llm(folder, **usual | arguments)


@torch.no_grad()
def logits_of(folder, head, firsts, seconds=None, **options):
    """transformers' logits for each text or pair, which it truncates."""
    plain = {"dtype": torch.float32, "attn_implementation": "eager"}  # SDPA has no cap
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(folder, **plain)
    own_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = zip(firsts, seconds, strict=True) if seconds else firsts
    options = {"truncation": True, "return_tensors": "pt"} | options
    return [model(**own_tokenizer([x], **options)).logits[0] for x in inputs]


def scores(llm, queries, documents, **options):
    options = {"truncate_prompt_tokens": -1, "use_tqdm": False} | options
    return [output.outputs.score for output in llm.score(queries, documents, **options)]


def encoded(llm, prompts, task, params=None, **options):
    options = {"truncate_prompt_tokens": -1, "use_tqdm": False} | options
    return [x.outputs.data for x in llm.encode(prompts, params, pooling_task=task, **options)]


def assert_close(ours, theirs, tolerance=2e-4):
    """Entry by entry, since those of a token task differ in length."""
    for mine, expected in zip(ours, theirs, strict=True):
        assert np.shape(mine) == np.shape(expected)
        np.testing.assert_allclose(mine, expected, rtol=tolerance, atol=tolerance)
