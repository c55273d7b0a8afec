"""Small seeded checkpoints that transformers writes, and what transformers computes from them."""

import copy
import functools
import json
from pathlib import Path

import torch

QUANTIZED_CHECKPOINTS = Path(__file__).parent / "models/quantization/checkpoints"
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
_SCALED_ROPE = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}
_GRANITE = {
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_QWEN_MOE = _GATED | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_DEEPSEEK = {
    "intermediate_size": 96,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "rope_parameters": _SCALED_ROPE | {"rope_type": "yarn", "mscale": 0.9, "mscale_all_dim": 0.7},
}
_GROUPED = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
_INDEXER = {"index_n_heads": 20, "index_head_dim": 16, "index_topk": 6}
_DEEPSEEK_V4 = _INDEXER | {
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "compress_rate_hca": 24,
    "num_hash_layers": 2,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 12,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "swiglu_limit": 1.5,
    "rope_parameters": _SCALED_ROPE | {"rope_type": "yarn"},
}
_GEMMA = _GATED | {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 20}
_GEMMA3 = {
    "sliding_window_pattern": 3,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 2.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_GEMMA4 = _GATED | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 20,
    "head_dim": 16,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e3,
            "partial_rotary_factor": 0.25,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_GEMMA4_EDGE = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_GEMMA4_K_EQ_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_MOE = _GEMMA4_K_EQ_V | {
    "num_key_value_heads": 4,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
_GLM = _GATED | {
    "head_dim": 32,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
}
_MINISTRAL3 = _GATED | {
    "head_dim": 16,
    "rope_parameters": _SCALED_ROPE
    | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
}
_DELTA_NET = _GATED | {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_SHARED_EXPERT = _QWEN_MOE | {"shared_expert_intermediate_size": 32}
_MAMBA2 = {"num_heads": 8, "head_dim": 16, "state_size": 24, "n_groups": 2, "chunk_size": 32}
_GRANITE_H = _GATED | {
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 48,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
}
_NEMOTRON_H = _GATED | {
    "hybrid_override_pattern": "ME*M-",
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 12,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
    "n_routed_experts": 8,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 48,
    "routed_scaling_factor": 1.5,
}

RECURRENT = {
    "qwen3.5": ("qwen3_5_text", _DELTA_NET | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA_NET | _SHARED_EXPERT),
    "qwen3-next": ("qwen3_next", _DELTA_NET | _SHARED_EXPERT | {"mlp_only_layers": [0]}),
    "mamba": ("mamba", {"state_size": 8, "use_bias": True}),
    "mamba2": ("mamba2", _MAMBA2 | {"time_step_limit": (0.55, 0.9), "use_bias": True}),
    "granite-h": ("granitemoehybrid", _GRANITE_H | _GRANITE),
    "granite-h-dense": (
        "granitemoehybrid",
        _GRANITE_H | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "nemotron-h": ("nemotron_h", _NEMOTRON_H),
    "lfm2": ("lfm2", _GATED | {"full_attn_idxs": [1], "block_multiple_of": 16, "conv_bias": True}),
}
"""Families with recurrent layers."""
SLOW_VARIANTS = {
    "glm4-moe": ("glm4_moe", _GLM),
    "ministral3": ("ministral3", _MINISTRAL3),
    "gemma4-edge": ("gemma4_text", _GEMMA4 | _GEMMA4_EDGE),
    "gemma4-moe": ("gemma4_text", _GEMMA4 | _GEMMA4_MOE),
    "gemma4-unified": ("gemma4_unified_text", _GEMMA4 | _GEMMA4_K_EQ_V),
}
"""Families that only `make test-all` compares with transformers."""
VARIANTS = RECURRENT | {
    "qwen3": ("qwen3", _GATED | {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", _GATED),
    "qwen2-window": ("qwen2", _GATED | _WINDOWED),
    "llama": ("llama", _GATED),
    "llama-bias": ("llama", _GATED | {"attention_bias": True, "mlp_bias": True}),
    "llama-odd": ("llama", _GATED | {"hidden_size": 72, "num_attention_heads": 6, "head_dim": 20}),
    "llama-llama3": ("llama", _GATED | {"rope_parameters": _SCALED_ROPE | _LLAMA3}),
    "llama-yarn": ("llama", _GATED | {"rope_parameters": _SCALED_ROPE | {"rope_type": "yarn"}}),
    "llama-linear": (
        "llama",
        _GATED | {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    ),
    "mistral": ("mistral", _GATED | {"sliding_window": 20}),
    "opt": ("opt", {"ffn_dim": 96}),
    "opt-350m": ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 32, "do_layer_norm_before": False}),
    "gpt2": ("gpt2", {}),
    "mixtral": ("mixtral", _GATED | {"num_local_experts": 5, "num_experts_per_tok": 2}),
    "granitemoe": ("granitemoe", _GATED | _GRANITE),
    "qwen2-moe": ("qwen2_moe", _QWEN_MOE | _WINDOWED | {"shared_expert_intermediate_size": 80}),
    "qwen3-moe": ("qwen3_moe", _QWEN_MOE | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "deepseek-v2-lite": ("deepseek_v2", _DEEPSEEK | {"q_lora_rank": None}),
    "deepseek-v2": ("deepseek_v2", _DEEPSEEK | _GROUPED | {"topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("deepseek_v3", _DEEPSEEK | _GROUPED),
    "deepseek-v3.2": ("deepseek_v32", _DEEPSEEK | _GROUPED | _INDEXER),
    "deepseek-v4": ("deepseek_v4", _DEEPSEEK_V4),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA | _GEMMA3),
}
VARIANTS |= SLOW_VARIANTS
BRIDGED = {
    "phi3": ("phi3", _GATED | {"pad_token_id": None, "sliding_window": 20}),
    "olmo2": ("olmo2", _GATED),
    "gpt-neox": ("gpt_neox", {"intermediate_size": 96}),
    "stablelm": ("stablelm", _GATED | {"use_qkv_bias": True, "qk_layernorm": True}),
    "cohere2": ("cohere2", _GATED | {"sliding_window": 20, "sliding_window_pattern": 2}),
}
"""Families that run on transformers' own code."""
_TRAINED_BUFFERS = ("correction_bias", "layer_scalar")


def save_checkpoint(name, folder, seed=0, **saving):
    from transformers import AutoConfig, AutoModelForCausalLM

    family, fields = (VARIANTS | BRIDGED)[name] if isinstance(name, str) else name
    config = AutoConfig.for_model(family, **copy.deepcopy(_COMMON | fields))
    model = AutoModelForCausalLM.from_config(config)
    randomized(model, seed).save_pretrained(folder, **saving)
    tokenizer().save_pretrained(folder)
    return folder


def randomized(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    trained = [x for x in model.named_buffers() if x[0].endswith(_TRAINED_BUFFERS)]
    for path, weight in [*model.named_parameters(), *trained]:
        # The default init (norm weights of one, zero biases, tiny weights) would hide wrong wiring.
        is_factor = weight.ndim == 1 and path.endswith(("weight", "scale", "scalar"))
        weight.data.normal_(float(is_factor), 0.15, generator=generator)
        if path.endswith("A_log"):  # some heads must remember hundreds of tokens
            weight.data.uniform_(-7, 0, generator=generator)
    for path, table in model.named_buffers():
        if path.endswith("tid2eid"):  # it starts with expert 0 for every token
            scores = torch.rand(len(table), model.config.n_routed_experts, generator=generator)
            table.copy_(scores.topk(table.shape[1]).indices)
    return model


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

    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}  # SDPA has no cap
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **plain).to(device).eval()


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


def edit_config(folder, without=(), **fields):
    """Rewrites config.json, and makes sure that the next reference reads it again."""
    path = folder / "config.json"
    edited = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({name: x for name, x in edited.items() if name not in without}))
    reference_model.cache_clear()
    return folder
