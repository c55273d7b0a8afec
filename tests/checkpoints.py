"""Small seeded checkpoints that transformers writes, and what transformers computes from them."""

import functools

import torch

VOCAB_SIZE = 517
BOS, EOS = 0, 1
TEXT = (
    "The tide went out at four, and the herons came down to the flats. Nobody in the village "
    "kept a clock: the ferry's bell told the hours, and the baker's smoke told the weather. "
    'A notice on the quay read {"name": "Marta", "boats": [1, 2, 30], "open": true}.\n'
    "On market days the square smelled of tar, lemons and wet rope, and children sold crabs.\n\n"
)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_GATED = {"intermediate_size": 96, "num_key_value_heads": 2}
_STRETCHED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}

VARIANTS = {
    "qwen3": ("qwen3", _GATED | {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", _GATED),
    "qwen2-window": ("qwen2", _GATED | _WINDOWED),
    "llama": ("llama", _GATED),
    "llama-bias": ("llama", _GATED | {"attention_bias": True, "mlp_bias": True}),
    "llama-odd": ("llama", _GATED | {"hidden_size": 72, "num_attention_heads": 6, "head_dim": 20}),
    "llama-llama3": ("llama", _GATED | {"rope_parameters": _STRETCHED | _LLAMA3}),
    "llama-yarn": ("llama", _GATED | {"rope_parameters": _STRETCHED | {"rope_type": "yarn"}}),
    "llama-linear": (
        "llama",
        _GATED | {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    ),
    "mistral": ("mistral", _GATED | {"sliding_window": 20}),
    "opt": ("opt", {"ffn_dim": 96}),
    "opt-350m": ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 32, "do_layer_norm_before": False}),
    "gpt2": ("gpt2", {}),
}


def save_checkpoint(name, folder, seed=0, **saving):
    from transformers import AutoConfig, AutoModelForCausalLM

    family, fields = VARIANTS[name]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **_COMMON | fields))
    generator = torch.Generator().manual_seed(seed)
    for path, weight in model.named_parameters():
        # The usual start, with gains of one, no biases and tiny weights, would hide wrong wiring.
        is_gain = weight.ndim == 1 and path.endswith("weight")
        weight.data.normal_(float(is_gain), 0.15, generator=generator)
    model.save_pretrained(folder, **saving)
    tokenizer().save_pretrained(folder)
    return folder


@functools.cache
def tokenizer():
    """Byte-level BPE with fewer entries than the models have logits, as published ones have."""
    from tokenizers import ByteLevelBPETokenizer, processors
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT], 400, 1, False, ["<s>", "</s>"])
    trained.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, bos_token="<s>", eos_token="</s>"
    )
    wrapped.add_tokens(["<think>", "</think>"])
    wrapped.chat_template = TEMPLATE
    return wrapped


@functools.lru_cache(maxsize=2)
def reference_model(folder, device="cpu", dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()


@torch.no_grad()
def reference_logits(folder, tokens, device="cpu", dtype=torch.float32):
    """[len(tokens), vocabulary]: row i predicts token i + 1."""
    model = reference_model(folder, device, dtype)
    return model(torch.tensor([tokens], device=device)).logits[0].float().cpu()


def logprob_errors(folder, output, **reference):
    """How far each logprob in a request's output is from the one that transformers gives."""
    errors = []
    for completion in output.outputs:
        tokens = output.prompt_token_ids + completion.token_ids
        expected = reference_logits(folder, tokens, **reference).log_softmax(-1)
        start = len(output.prompt_token_ids) - 1
        for logprobs, first in ((output.prompt_logprobs, 0), (completion.logprobs, start)):
            if logprobs is not None:
                ids = torch.tensor(logprobs.token_ids).long()
                assert ids[:, 0].tolist() == tokens[first + 1 : first + 1 + len(ids)]
                wanted = expected[first : first + len(ids)].gather(1, ids)
                errors.append((torch.tensor(logprobs.logprobs) - wanted).abs().flatten())
    return torch.cat(errors)
