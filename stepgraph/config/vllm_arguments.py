"""The arguments of vLLM's `LLM` and `EngineArgs` that are not fields of `EngineConfig`.

Each is another name for one of our settings, has no effect, or is refused if it asks for anything.
Names that vLLM has dropped are here too, where public programs still pass them.
"""

import os
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from stepgraph.config import checks


class _Alias(NamedTuple):
    """An argument that stands for one key of a nested config."""

    type: Any
    config: str
    key: str


class _Unsupported(NamedTuple):
    type: Any
    reason: str
    accepted: tuple[Any, ...] = ()
    """The values that ask for nothing, besides the empty ones."""


ALIASES = {
    "cudagraph_capture_sizes": _Alias(list[int], "compilation_config", "cudagraph_capture_sizes"),
    "max_cudagraph_capture_size": _Alias(int, "compilation_config", "max_cudagraph_capture_size"),
    "spec_method": _Alias(str, "speculative_config", "method"),
    "spec_model": _Alias(str, "speculative_config", "model"),
    "spec_tokens": _Alias(int, "speculative_config", "num_speculative_tokens"),
    "rope_scaling": _Alias(dict, "hf_overrides", "rope_scaling"),
    "rope_theta": _Alias(float, "hf_overrides", "rope_theta"),
}

# These change vLLM's speed, memory or logs, or only tune a feature that is refused below.
_NO_EFFECT_BY_TYPE: dict[Any, str] = {
    bool: """
        aggregate_engine_logging allow_deprecated_quantization async_scheduling cudagraph_metrics
        disable_async_output_proc disable_chunked_mm_input disable_custom_all_reduce
        disable_hybrid_kv_cache_manager disable_log_requests disable_mm_preprocessor_cache
        disable_nccl_for_dp_synchronization enable_bf16x3_router_gemm enable_cumem_allocator
        enable_ep_weight_filter enable_extensible_kv_cache
        enable_flashinfer_autotune enable_layerwise_nvtx_tracing enable_log_requests
        enable_logging_iteration_details enable_mfu_metrics enable_mm_processor_stats
        fail_on_environ_validation fully_sharded_loras jit_monitor_verbose kv_cache_metrics
        kv_sharing_fast_prefill numa_bind ray_workers_use_nsight scheduler_reserve_full_isl
        skip_mm_profiling specialize_active_lora use_fp64_gumbel use_tqdm_on_load
        use_v2_block_manager
    """,
    int: """
        _api_process_count _api_process_rank cp_kv_cache_interleave_size
        cpu_distributed_timeout_seconds data_parallel_rpc_port
        dcp_kv_cache_interleave_size long_prefill_token_threshold
        mamba_block_size mamba_cache_philox_rounds master_port max_cpu_loras
        max_long_partial_prefills max_num_partial_prefills max_num_scheduled_tokens
        max_parallel_loading_workers max_seq_len_to_capture mm_shm_cache_max_object_size_mb
        num_scheduler_steps offload_num_in_group offload_prefetch_step optimization_level
        prefill_schedule_interval prefix_match_unit renderer_num_workers
        safetensors_prefetch_block_size safetensors_prefetch_num_threads stream_interval
        ubatch_size
    """,
    float: """
        kv_cache_metrics_sample mm_encoder_fp8_scale_save_margin mm_ipc_gpu_memory_gb
        mm_processor_cache_gb shutdown_timeout swap_space watermark
    """,
    str: """
        allowed_local_media_path data_parallel_address data_parallel_backend
        dcp_comm_backend expert_placement_strategy gdn_prefill_backend guided_decoding_backend
        jit_monitor_mode kv_offloading_backend linear_backend mamba_backend mamba_cache_mode
        master_addr mm_encoder_attn_backend mm_encoder_tp_mode mm_processor_cache_type
        mm_tensor_ipc moe_backend offload_backend performance_mode prefix_caching_hash_algo
        pt_load_map_location safetensors_load_strategy scheduling_policy
        show_hidden_metrics_for_version
    """,
    list[int]: "numa_bind_nodes",
    list[str]: """
        allowed_media_domains collect_detailed_traces cpu_offload_params ignore_patterns
        numa_bind_cpus offload_params served_model_name
    """,
    dict: """
        additional_config attention_config ir_op_priority kernel_config
        model_loader_extra_config
    """,
}
NO_EFFECT = {name: kind for kind, names in _NO_EFFECT_BY_TYPE.items() for name in names.split()}

_ONE_MACHINE = "several machines need torchrun and distributed_executor_backend='external_launcher'"
_REPLICAS = "one engine runs all of its data_parallel_size replicas"
_ON_DEVICE = "weights stay on the device; quantization='fp8' halves them"
_NO_CONTEXT_PARALLELISM = "there is no context parallelism"
_ENCODER_PRECISION = "encoders run in the model's dtype"
_STATE_PRECISION = "recurrent state has a fixed precision"
_WHOLE_ADAPTER = "an adapter is applied as peft applies it"
_NO_PLUGINS = "vLLM's plugins and classes cannot run here"

UNSUPPORTED = {
    "calculate_kv_scales": _Unsupported(bool, "an FP8 cache takes the checkpoint's scales, or 1"),
    "code_revision": _Unsupported(str, "tokenizer_revision names the only code that may run"),
    "config_format": _Unsupported(str, "the model needs a config.json", ("auto", "hf")),
    "cpu_offload_gb": _Unsupported(float, _ON_DEVICE),
    "data_parallel_external_lb": _Unsupported(bool, _REPLICAS),
    "data_parallel_hybrid_lb": _Unsupported(bool, _REPLICAS),
    "data_parallel_multi_port_external_lb": _Unsupported(bool, _REPLICAS),
    "data_parallel_rank": _Unsupported(int, _REPLICAS),
    "data_parallel_size_local": _Unsupported(int, _REPLICAS),
    "data_parallel_start_rank": _Unsupported(int, _REPLICAS),
    "decode_context_parallel_size": _Unsupported(int, _NO_CONTEXT_PARALLELISM, (1,)),
    "default_mm_loras": _Unsupported(dict, "pass a lora_request with each prompt"),
    "diffusion_config": _Unsupported(dict, "diffusion models do not run here"),
    "disable_sliding_window": _Unsupported(bool, "max_model_len can keep prompts in the window"),
    "ec_transfer_config": _Unsupported(dict, "an encoder's outputs stay in their engine"),
    "enable_mamba_cache_stochastic_rounding": _Unsupported(bool, _STATE_PRECISION),
    "enable_mixed_moe_lora_format": _Unsupported(bool, _WHOLE_ADAPTER),
    "enable_mm_embeds": _Unsupported(bool, "pass images, or use enable_prompt_embeds"),
    "enable_moe_shared_loras": _Unsupported(bool, _WHOLE_ADAPTER),
    "enable_return_routed_experts": _Unsupported(bool, "outputs do not record the experts"),
    "enable_tower_connector_lora": _Unsupported(bool, "only the language model takes adapters"),
    "hf_config_path": _Unsupported(str, "hf_overrides changes the model's config"),
    "interleave_mm_strings": _Unsupported(bool, "the chat template places the images"),
    "io_processor_plugin": _Unsupported(str, _NO_PLUGINS),
    "kv_cache_dtype_skip_layers": _Unsupported(list[str], "all layers share kv_cache_dtype"),
    "kv_events_config": _Unsupported(dict, "the KV cache publishes no events"),
    "kv_offloading_size": _Unsupported(float, "use kv_transfer_config's OffloadingConnector"),
    "lora_dtype": _Unsupported(str, "adapters run in the model's dtype", ("auto",)),
    "lora_target_modules": _Unsupported(list[str], _WHOLE_ADAPTER),
    "mamba_cache_dtype": _Unsupported(str, _STATE_PRECISION, ("auto",)),
    "mamba_config": _Unsupported(dict, _STATE_PRECISION),
    "mamba_ssm_cache_dtype": _Unsupported(str, _STATE_PRECISION, ("auto", "float32")),
    "media_io_kwargs": _Unsupported(dict, "decode the media yourself, and pass the result"),
    "mm_encoder_attn_dtype": _Unsupported(str, _ENCODER_PRECISION),
    "mm_encoder_fp8_scale_path": _Unsupported(str, _ENCODER_PRECISION),
    "mm_encoder_fp8_scale_save_path": _Unsupported(str, _ENCODER_PRECISION),
    "mm_encoder_only": _Unsupported(bool, "the language model always runs"),
    "model_class_overrides": _Unsupported(dict, "use stepgraph.register_model"),
    "model_weights": _Unsupported(str, "weights come from the model's folder or repository"),
    "nnodes": _Unsupported(int, _ONE_MACHINE, (1,)),
    "node_rank": _Unsupported(int, _ONE_MACHINE),
    "offload_group_size": _Unsupported(int, _ON_DEVICE),
    "otlp_traces_endpoint": _Unsupported(str, "no traces are sent; see get_metrics"),
    "override_attention_dtype": _Unsupported(str, "attention runs in the model's dtype"),
    "prefill_context_parallel_size": _Unsupported(int, _NO_CONTEXT_PARALLELISM, (1,)),
    "profiler_config": _Unsupported(dict, "use `with llm.profile(path)`"),
    "quantization_config": _Unsupported(dict, 'pass a quantized checkpoint, or quantization="fp8"'),
    "reasoning_parser_plugin": _Unsupported(str, _NO_PLUGINS),
    "return_sampling_mask": _Unsupported(bool, "outputs do not record the tokens that top-p kept"),
    "scheduler_cls": _Unsupported(str, _NO_PLUGINS),
    "video_pruning_rate": _Unsupported(float, "prompts cannot have videos"),
    "weight_transfer_config": _Unsupported(dict, "use load_weights or worker_extension_cls"),
    "worker_cls": _Unsupported(str, "use worker_extension_cls", ("auto",)),
}

# Arguments whose values decide which of our settings they stand for.
_RENAMED = {
    "convert": str,
    "task": str,
    "device_ids": list[int],
    "tokens_only": bool,
    "structured_outputs_config": dict,
}
_RUNNER_OF_TASK = {"generate": "generate"} | dict.fromkeys(
    ["embed", "embedding", "classify", "score", "reward"], "pooling"
)

TYPES: dict[str, Any] = {
    **{name: alias.type for name, alias in ALIASES.items()},
    **_RENAMED,
    **NO_EFFECT,
    **{name: argument.type for name, argument in UNSUPPORTED.items()},
}
"""Every name in this file, with the type that its flag takes."""

# Values of our own arguments that only choose among vLLM's implementations.
VALUES_WITHOUT_EFFECT = {
    "all2all_backend": """
        deepep_high_throughput deepep_low_latency deepep_v2 flashinfer_all2allv
        flashinfer_nvlink_one_sided flashinfer_nvlink_two_sided mori_high_throughput
        mori_low_latency naive nixl_ep pplx
    """,
    "attention_backend": """
        auto cutlass_mla flash_attn flash_attn_mla flashinfer flashinfer_mla flashmla
        flex_attention torch_sdpa triton_attn triton_mla xformers
    """,
    "distributed_executor_backend": "ray",
    "load_format": "fastsafetensors hf instanttensor runai_streamer",
}
# Keys of nested configs, when they are given as dicts.
KEYS_WITHOUT_EFFECT = {
    "compilation_config": """
        backend compile_cache_save_format compile_mm_encoder compile_ranges_endpoints
        cudagraph_copy_inputs cudagraph_mm_encoder cudagraph_num_of_warmups
        cudagraph_specialize_lora custom_ops dynamic_shapes_config use_inductor
        use_inductor_graph_partition
    """,
    "speculative_config": """
        attention_backend disable_padded_drafter_batch enforce_eager max_model_len moe_backend
        use_local_argmax_reduction
    """,
}
# vLLM's ways to write the defaults of our own arguments.
_DEFAULTS = {
    "max_model_len": (-1, "auto"),
    "reasoning_parser": ("",),
    "worker_extension_cls": ("",),
}


def translate(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The arguments under our names, and the names of those that have no effect."""
    ours = {name: value for name, value in arguments.items() if name not in TYPES}
    theirs = {name: x for name, x in arguments.items() if name in TYPES and x is not None}
    without_effect = [name for name in theirs if name in NO_EFFECT]
    for name, values in VALUES_WITHOUT_EFFECT.items():
        if isinstance(ours.get(name), str) and ours[name].lower() in values.split():
            without_effect.append(name)
            del ours[name]
    for name, keys in KEYS_WITHOUT_EFFECT.items():
        if isinstance(config := ours.get(name), Mapping):
            ours[name] = {key: value for key, value in config.items() if key not in keys.split()}
            without_effect += [f"{name}.{key}" for key in config if key not in ours[name]]
    for name, defaults in _DEFAULTS.items():
        if isinstance(ours.get(name), int | str) and ours[name] in defaults:
            del ours[name]
    for name, value in theirs.items():
        if name in UNSUPPORTED:
            _refuse_if_set(name, value, UNSUPPORTED[name])
        elif name in ALIASES:
            _set_nested(ours, name, value)
        elif name in ("convert", "task"):
            if checks.choice(name, value, ("auto", "none", *_RUNNER_OF_TASK)) in _RUNNER_OF_TASK:
                _set(ours, "runner", _RUNNER_OF_TASK[value], name, unset="auto")
            if value in ("embed", "embedding"):  # a classifier then goes without its head
                asked = checks.mapping("pooler_config", ours.get("pooler_config") or {})
                ours["pooler_config"] = {"task": "embed"} | asked
        elif name == "device_ids":
            _set(ours, "devices", value, name)
        elif name == "tokens_only" and checks.flag(name, value):
            ours["skip_tokenizer_init"] = True
        elif name == "structured_outputs_config":
            without_effect += _structured_outputs(ours, checks.mapping(name, value))
    if ours.get("batch_invariant") is None:
        ours["batch_invariant"] = _batch_invariant_variable()
    return ours, without_effect


def _refuse_if_set(name: str, value: Any, argument: _Unsupported) -> None:
    if value and value not in argument.accepted:
        raise ValueError(f"{name}={reprlib.repr(value)} is not supported: {argument.reason}")


def _set(arguments: dict[str, Any], name: str, value: Any, alias: str, unset: Any = None) -> None:
    if arguments.get(name) not in (None, unset, value):
        raise ValueError(f"{alias} contradicts {name}={arguments[name]!r}; pass only one of them")
    arguments[name] = value


def _set_nested(ours: dict[str, Any], name: str, value: Any) -> None:
    _, config_name, key = ALIASES[name]
    config = ours.get(config_name)
    if config_name == "compilation_config" and isinstance(config, int):
        config = {"mode": config}
    fields = checks.mapping(config_name, getattr(config, "__dict__", None) or config or {})
    _set(fields, key, value, name)
    ours[config_name] = fields


def _structured_outputs(ours: dict[str, Any], config: dict[str, Any]) -> list[str]:
    """Returns the names of the keys that have no effect."""
    if parser := config.pop("reasoning_parser", None):
        _set(ours, "reasoning_parser", parser, "structured_outputs_config")
    backend = config.pop("backend", None)
    for key, value in config.items():
        reason = "a request's StructuredOutputsParams has the options"
        _refuse_if_set(f"structured_outputs_config.{key}", value, _Unsupported(bool, reason))
    return ["structured_outputs_config.backend"] if backend else []


def _batch_invariant_variable() -> bool:
    value = os.environ.get("VLLM_BATCH_INVARIANT") or "0"
    return checks.choice("VLLM_BATCH_INVARIANT", value, ("0", "1")) == "1"
