"""Each field of config.json gives transformers' result, or a refusal that names it."""

import copy
import dataclasses
import json
import math
import shutil

import pytest
import torch
import transformers

from stepgraph.models import ModelConfig, registry
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.config_fields import is_harmless, is_read
from tests.checkpoints import (
    RECURRENT,
    edit_config,
    logprob_errors,
    randomized,
    save_checkpoint,
)
from tests.engines import greedy, prompts_of, run, small_llm
from tests.marks import slow

FULL, SLIDING = "full_attention", "sliding_attention"
DECODERS = [
    "llama",
    "mistral",
    "mixtral",
    "qwen2-window",
    "qwen3",
    "qwen2-moe",
    "qwen3-moe",
    "granitemoe",
    "deepseek-v2",
    "deepseek-v3",
    "gemma2",
    "gemma3",
    "opt",
    "gpt2",
]
HYBRIDS = [name for name in RECURRENT if name != "granite-h-dense"]
ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert", "mpnet"]
MODEL_TYPES = [
    *("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe"),
    *("granitemoe", "deepseek_v2", "deepseek_v3", "gemma2", "gemma3_text", "opt", "gpt2"),
    *("glm4_moe", "ministral3", "gemma4_text", "gemma4_unified_text", "gpt_oss"),
    *("whisper", *ENCODERS),
    *(RECURRENT[name][0] for name in HYBRIDS),
]
TIME_STEP_INIT = {"time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"}
UNUSED_BY_TRANSFORMERS = {
    "deepseek_v2": {"head_dim"},
    "gemma3_text": {"attn_logit_softcapping"},
    "whisper": {"scale_embedding"},
    "mamba2": {"time_step_rank"},
    "modernbert": {"cls_token_id", "sep_token_id"},
    "nemotron_h": {
        *("attention_bias", "expand", "mamba_proj_bias", "n_shared_experts", "sliding_window"),
        *("moe_shared_expert_overlap", "mtp_layers_block_type", "num_nextn_predict_layers"),
    },
}
NOT_IN_THE_RESULT = {
    "mamba": TIME_STEP_INIT
    | {"time_step_scale", "time_step_init_scheme", "use_mambapy", "use_associative_scan"},
    "mamba2": TIME_STEP_INIT | {"chunk_size"},
    "granitemoehybrid": {"mamba_chunk_size"},
    # Also the head for masked tokens, which is not loaded.
    "modernbert": {"initializer_cutoff_factor", "deterministic_flash_attn", "decoder_bias"}
    | {"sparse_prediction", "sparse_pred_ignore_index"},
    # transformers clamps dt to time_step_min, but only in prefill. We never do, as vLLM.
    "nemotron_h": TIME_STEP_INIT
    | {"chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "num_logits_to_keep"},
}
"""They set initial weights, or how transformers runs the scan."""
DERIVED = {
    "mamba": ["intermediate_size"],
    "granitemoehybrid": ["mamba_d_head"],
    "lfm2": ["layer_types"],
}
"""Saved, they would hide the fields that they come from."""
OTHER_VALUES = {
    "final_logit_softcapping": 1.5,
    "hidden_act": "gelu_fast",
    "hidden_activation": "relu",
    "activation": "relu",
    "activation_function": "gelu_python",
    "head_dim": 24,
    "n_inner": 80,
    "q_lora_rank": None,
    "pad_token_id": 0,
    "rms_norm_eps": 0.1,
    "layer_norm_eps": 0.1,
    "layer_norm_epsilon": 0.1,
    "sliding_window": 7,
    "layer_types": [FULL, SLIDING, FULL],
    "mlp_only_layers": [2],
    "topk_method": "greedy",
    "num_experts_per_tok": 1,
    "topk_group": 3,
    "n_group": 3,
    "use_bidirectional_attention": True,
    "mlp_hidden_act": "silu",
    "mamba_hidden_act": "relu",
    "norm_eps": 0.1,
    "time_step_limit": [0.6, 0.8],
    "position_embedding_type": "rope",
    "moe_latent_size": 32,
    "full_attn_idxs": [0, 2],
    "classifier_pooling": "mean",
    "classifier_activation": "relu",
    "local_attention": 9,
}
ROPES = [
    {"rope_type": "dynamic", "rope_theta": 50.0, "factor": 4.0},
    {"type": "yarn", "factor": None, "original_max_position_embeddings": 32, "beta_fast": 4},
    {"rope_type": "yarn", "factor": 2.0, "attention_factor": 1.5, "truncate": False},
]
PROPORTIONAL = {
    "rope_type": "proportional",
    "rope_theta": 50.0,
    "partial_rotary_factor": 0.4,
    "factor": 2.0,
}
FOREIGN_FIELDS = {
    "is_causal": False,
    "mlp_bias": True,
    "attention_bias": True,
    "sliding_window": 7,
    "sliding_window_pattern": 5,
    "layer_types": [FULL, SLIDING, FULL],
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 16,
    "hidden_act": "relu",
    "num_experts": 4,
    "num_local_experts": 4,
    "scoring_func": "sigmoid",
    "rope_interleave": False,
    "attn_logit_softcapping": 0.5,
}
"""Some family reads each. Converted checkpoints carry them into families that do not."""
GRANITE_WITHOUT_MAMBA = {
    "layer_types": ["attention"] * 3,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
}


def error_of(folder, **arguments):
    with small_llm(folder, skip_tokenizer_init=True, **arguments) as llm:
        (output,) = run(llm, prompts_of(40), greedy(2, logprobs=1, prompt_logprobs=1))
    return logprob_errors(folder, output).max()


def embedding_error_of(folder):
    (prompt,) = prompts_of(40)
    pooling = {"runner": "pooling", "pooler_config": {"pooling_type": "MEAN", "normalize": False}}
    with small_llm(folder, skip_tokenizer_init=True, max_model_len=64, **pooling) as llm:
        (output,) = llm.embed(prompt, use_tqdm=False)
    model = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        hidden = model(torch.tensor([prompt["prompt_token_ids"]]))[0]
    return (hidden[0].mean(0) - torch.tensor(output.outputs.embedding)).abs().max()


def declared_fields(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    if not dataclasses.is_dataclass(config_class):
        return [*config_class().to_dict(), *config_class.attribute_map]
    return [
        *(field.name for field in dataclasses.fields(config_class)),
        *config_class.attribute_map,
    ]


def model_class_of(fields):
    names = registry.architectures_of(fields)
    return registry.native_model_class(ModelConfig({"architectures": names}))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_of_transformers_fields_is_read_refused_or_harmless(model_type):
    """A new version of transformers that adds a field fails here."""
    fields = {"model_type": model_type}
    fields["architectures"] = registry.architectures_of(fields)
    model_class = model_class_of(fields)
    assert model_class.defaults
    unknown = {
        name
        for name in declared_fields(model_type)
        if not is_read(name, model_class, fields) and not is_harmless(name)
    }
    unknown -= NOT_IN_THE_RESULT.get(model_type, set())
    assert unknown <= UNUSED_BY_TRANSFORMERS.get(model_type, set())


def saved_fields(checkpoint, name):
    if name not in ENCODERS:
        fields = Checkpoint(str(checkpoint(name))).config()
        if name.startswith("deepseek"):  # leave it to derive these from the fields that change
            del fields["head_dim"]
            fields.pop("qk_head_dim", None)
            fields["num_key_value_heads"] = None
        for derived in DERIVED.get(fields["model_type"], ()):
            del fields[derived]
        return fields
    inner = "hidden_dim" if name == "distilbert" else "intermediate_size"
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, inner: 48}
    if name == "modernbert":  # its defaults are past this vocabulary
        sizes |= {f"{kind}_token_id": 1 for kind in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.AutoConfig.for_model(name, vocab_size=517, **sizes)
    return json.loads(config.to_json_string())


def changes_of(fields):
    """Another value for each field that the family reads."""
    model_class = model_class_of(fields)
    theirs = transformers.CONFIG_MAPPING[fields["model_type"]](**copy.deepcopy(fields))
    theirs.allow_global_per_layer_attribute_access = True  # Gemma 4's heads differ by layer
    changes = {}
    for name in declared_fields(fields["model_type"]):
        if name not in {*model_class.defaults, *model_class.aliases, *model_class.supported}:
            continue
        value = getattr(theirs, name)
        if value is None and name not in OTHER_VALUES:  # such as the experts of a dense Gemma 4
            continue
        if (fields["model_type"], name) == ("nemotron_h", "time_step_limit"):
            continue  # transformers ignores it. We follow it, as the checkpoints' own code does
        if name in ("layer_types", "layers_block_type") and set(value or ()) - {FULL, SLIDING}:
            changes[name] = value[1:] + value[:1]
        elif name in OTHER_VALUES:
            changes[name] = OTHER_VALUES[name]
        elif isinstance(value, bool):
            changes[name] = not value
        elif name == "rope_parameters":
            changes[name] = {kind: rope | {"rope_theta": 50.0} for kind, rope in value.items()}
        else:
            changes[name] = value * 2
    if fields["model_type"] == "nemotron_h":  # its experts cannot form three groups
        changes |= {"n_group": 2, "topk_group": 2}
    return changes


def harmless_changes_of(fields):
    theirs = transformers.CONFIG_MAPPING[fields["model_type"]](**copy.deepcopy(fields))
    changes = {}
    for name in filter(is_harmless, declared_fields(fields["model_type"])):
        value = getattr(theirs, name)
        if name in ("return_dict", "is_encoder_decoder"):  # they change what the reference returns
            continue
        if isinstance(value, bool):
            changes[name] = not value
        elif isinstance(value, float):
            changes[name] = 0.3
    return changes


def outcome(folder, fields, changes):
    """Saves a checkpoint whose config.json is changed so, and compares the two libraries on it."""
    changed = fields | changes
    if "num_hidden_layers" in changes and "layer_types" in changed:
        changed["layer_types"] = changed["layer_types"] * 2
    is_encoder = fields["model_type"] in ENCODERS
    auto_class = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(changed))
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
        model = auto_class.from_config(config, attn_implementation="eager").eval()
        model(torch.arange(42)[None])
    except Exception:
        return "transformers cannot run it"
    randomized(model).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(changed))
    edit_config(folder)
    try:
        error = embedding_error_of(folder) if is_encoder else error_of(folder)
    except ValueError as refusal:
        assert any(name in str(refusal) for name in changes), (changes, refusal)
        return "refused"
    assert error < 1e-3, changes
    return "equal"


@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS, *map(slow, HYBRIDS)])
def test_changing_all_fields_at_once(checkpoint, tmp_path, name):
    fields = saved_fields(checkpoint, name)
    model_class = model_class_of(fields)
    changes = harmless_changes_of(fields) | changes_of(fields)
    for field in {*model_class.supported, *model_class.aliases, "num_hidden_layers", "head_dim"}:
        changes.pop(field, None)
    if "use_sliding_window" in changes:
        changes["use_sliding_window"] = True
    if name == "mamba2":  # its heads must fill expand * hidden_size
        changes["head_dim"] = 2 * fields["head_dim"]
    assert outcome(tmp_path, fields, changes) == "equal"


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS, *HYBRIDS, "glm4-moe", "gemma4-moe"])
def test_changing_each_field_alone(checkpoint, tmp_path, name):
    fields = saved_fields(checkpoint, name)
    foreign = {"is_causal": False} if name in ENCODERS else FOREIGN_FIELDS
    changes = [{field: x} for field, x in (foreign | changes_of(fields)).items()]
    if name in ("llama", "deepseek-v3", "gemma3", "qwen3.5", "lfm2"):
        changes += [{"rope_parameters": None, "rope_scaling": rope} for rope in ROPES]
    outcomes = [outcome(tmp_path, fields, change) for change in changes]
    assert outcomes.count("equal") > len(outcomes) / 2


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("mistral", {"layer_types": [FULL, SLIDING, FULL]}, "equal"),
        ("mistral", {"architectures": ["LlamaForCausalLM"]}, "equal"),
        ("mistral", {"architectures": None}, "equal"),
        ("qwen3", {"architectures": ["FSDPQwen3ForCausalLM"]}, "equal"),
        ("llama", {"architectures": ["LLaMAForCausalLM"], "n_positions": 8}, "equal"),
        ("llama", {"model_type": "granite", "residual_multiplier": 0.5}, "equal"),
        ("olmo2", {"model_type": "olmo3", "sliding_window": 7, "rope_parameters": None}, "equal"),
        ("llama", {"rope_parameters": ROPES[0]}, "equal"),
        ("llama", {"rope_parameters": None, "rope_scaling": ROPES[1]}, "equal"),
        ("llama-yarn", {"original_max_position_embeddings": 16}, "equal"),
        ("qwen2", {"mlp_bias": True}, "equal"),
        ("gemma2", {"layer_types": None, "sliding_window_pattern": 3}, "equal"),
        ("gemma3", {"rope_theta": 5.0}, "equal"),
        slow("llama", {"rope_parameters": PROPORTIONAL}, "equal"),
        slow("glm4-moe", {"rope_parameters": PROPORTIONAL}, "equal"),
        slow("ministral3", {"rope_parameters": None}, "equal"),
        slow("gemma4-edge", {"rope_parameters": None, "attention_k_eq_v": True}, "equal"),
        slow("gemma4-moe", {"layer_types": [SLIDING, FULL, SLIDING, SLIDING]}, "equal"),
        ("llama", {"is_causal": False}, "refused"),
        ("llama", {"hidden_act": "relu2"}, "equal"),
        ("mixtral", {"layer_types": [FULL, SLIDING, FULL], "sliding_window": 7}, "refused"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "refused"),
        slow("qwen3-next", {"layer_types": None, "full_attention_interval": 3}, "equal"),
        slow("qwen3.5", {"output_gate_type": "swish", "attn_output_gate": True}, "equal"),
        slow("qwen3.5", {"output_gate_type": "sigmoid"}, "refused"),
        slow("qwen3.5", {"attn_output_gate": False}, "refused"),
        ("mamba2", {"time_step_limit": [0.0, math.inf], "tie_word_embeddings": True}, "equal"),
        ("granite-h", GRANITE_WITHOUT_MAMBA, "equal"),
        slow("granite-h", {"num_local_experts": 0, "position_embedding_type": "nope"}, "equal"),
        slow("nemotron-h", {"hybrid_override_pattern": None}, "equal"),
        slow("nemotron-h", {"mamba_n_groups": 4, "mamba_d_conv": 3}, "equal"),
        slow("lfm2", {"block_ff_dim": 120, "tie_embedding": False}, "equal"),
    ],
)
def test_configs_as_people_have_them(checkpoint, tmp_path, name, changes, expected):
    assert outcome(tmp_path, saved_fields(checkpoint, name), changes) == expected


def test_a_llama_with_longrope_runs_on_transformers_code(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    factors = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32} | factors
    assert error_of(edit_config(folder, rope_parameters=rope)) < 1e-3


def test_dynamic_rope_ends_where_it_would_depend_on_the_length(checkpoint):
    overrides = {"rope_parameters": ROPES[0]}
    with pytest.raises(ValueError, match=r"256 positions\. Past them dynamic RoPE"):
        small_llm(checkpoint("llama"), hf_overrides=overrides, max_model_len=300)


def test_infinity_as_transformers_writes_it(tmp_path):
    fields = {"intermediate_size": 96, "clip_qkv": float("inf")}
    folder = save_checkpoint(("olmo", fields), tmp_path)
    edit_config(folder, clip_qkv={"__float__": "Infinity"})
    assert error_of(folder) < 1e-3


def test_a_bert_decoder_with_a_tied_bias(tmp_path):
    folder = save_checkpoint(("bert", {"intermediate_size": 96, "is_decoder": True}), tmp_path)
    assert error_of(folder) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("roberta", {"is_decoder": True}, "its positions do not count from 0"),
        (
            "llama4_text",
            {"intermediate_size_mlp": 96, "moe_layers": [], "num_key_value_heads": 2},
            "attention_chunk_size",
        ),
    ],
)
def test_decoders_that_cannot_run_say_why(tmp_path, model_type, fields, message):
    folder = save_checkpoint((model_type, {"intermediate_size": 96} | fields), tmp_path)
    with pytest.raises(ValueError, match=message):
        small_llm(folder, max_model_len=64)
