"""DeepSeek-V3.2 and V4 under the engine's features, past their windows, compression and top-k."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stepgraph.benchmarks.floor import decode_step_bytes
from stepgraph.compile.passes import PASSES
from stepgraph.models.sharding.compressed_attention import shard_compressed_attention
from stepgraph.models.sharding.tensor_parallel import RankGroup
from tests.checkpoints import edit_config, logprob_errors, reference_model, save_checkpoint
from tests.engines import (
    fill_kv_cache_with_nan,
    greedy,
    metric,
    prompts_of,
    run,
    run_ahead,
    sampled,
    small_llm,
)
from tests.models.families.deepseek_sparse import (
    FAMILY,
    FIELDS,
    mtp_draft_logits,
    save_packed,
    save_with_mtp_head,
)
from tests.runtime.distributed.ranks import EXPERTS, STAGES, TENSORS, launch
from tests.runtime.distributed.test_one_process import meta_model
from tests.runtime.lora.adapters import error_against_peft, save_adapter
from tests.runtime.recurrent.test_random_engines import COUNTED, check_random_engines
from tests.runtime.speculation.drafters import (
    reference_draft_logits,
    save_with_prediction_layer,
    speculating,
)
from tests.runtime.speculation.test_learned import watch_drafts

pytestmark = pytest.mark.slow
both = pytest.mark.parametrize("name", ["deepseek-v3.2", "deepseek-v4"])
FUSED = {"pass_config": dict.fromkeys(PASSES, True)}
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "back_off": False}
MTP = {"method": "mtp", "back_off": False}
WITH_LOGPROBS = greedy(10, logprobs=2, prompt_logprobs=2)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return save_packed(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    v32 = save_with_prediction_layer(tmp_path_factory.mktemp("v3"), "deepseek-v3.2")
    return {
        "deepseek-v3.2": edit_config(v32, without=["layer_types", "mlp_layer_types"]),
        "deepseek-v4": save_with_mtp_head(tmp_path_factory.mktemp("v4")),
    }


def errors_of(folder, reference=None, lengths=(1, 150, 33), **arguments):
    with small_llm(folder, **arguments) as llm:
        outputs = run(llm, prompts_of(*lengths), WITH_LOGPROBS)
    return torch.cat([logprob_errors(reference or folder, output) for output in outputs])


def test_random_v4_engines_answer_as_transformers_would(checkpoint):
    seen = check_random_engines(checkpoint, ["deepseek-v4"], 8, 0)
    assert [name for name in [*COUNTED, "hits on an output"] if not seen[name]] == []


@pytest.mark.parametrize("drafting", [None, NGRAM])
def test_v32_through_chunks_prefix_hits_preemptions_and_forks(checkpoint, drafting):
    folder = checkpoint("deepseek-v3.2")
    (shared,), tails = prompts_of(50), prompts_of(3, 30, 11, seed=1)
    prompts = [{key: shared[key] + tail[key] for key in tail} for tail in tails]
    params = sampled(24, n=2, seed=1, temperature=9, logprobs=2, allowed_token_ids=[5, 6, 7])
    small = {"block_size": 4, "max_num_batched_tokens": 24, "num_gpu_blocks_override": 34}
    with small_llm(folder, speculative_config=drafting, **small) as llm:
        run_ahead(llm)
        fill_kv_cache_with_nan(llm)
        outputs = run(llm, prompts, params)
        assert metric(llm, "num_preemptions") * metric(llm, "prefix_cache_hits") > 0
        assert not drafting or metric(llm, "spec_decode_num_accepted_tokens") > 0
    assert max(logprob_errors(folder, output).max() for output in outputs) < 1e-3


def test_the_published_ratios_and_window(tmp_path):
    sizes = {"compress_rate_hca": 128, "sliding_window": 128, "max_position_embeddings": 512}
    folder = save_checkpoint((FAMILY, FIELDS | sizes), tmp_path)
    assert errors_of(folder, lengths=(378,), max_model_len=512).max() < 1e-3


def test_deepseeks_layout_of_the_config(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("deepseek-v4"), tmp_path / "v4")
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    derived = ["layer_types", "mlp_layer_types", "rope_parameters", "partial_rotary_factor"]
    fields = {"compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 2, "qk_rope_head_dim": 8}
    edit_config(folder, without=derived, rope_scaling=rope, **fields)
    assert errors_of(folder, checkpoint("deepseek-v4")).max() < 1e-3


@both
def test_compiled_with_every_fusion(checkpoint, name):
    assert errors_of(checkpoint(name), compilation_config=FUSED).max() < 1e-3


def test_compiled_code_is_not_shared_by_block_sizes_that_give_one_cache_shape(tmp_path):
    only_hca = {"num_hidden_layers": 1, "compress_ratios": [128]}
    folder = save_checkpoint((FAMILY, FIELDS | only_hca), tmp_path)
    for block_size in (16, 8):
        assert errors_of(folder, compilation_config=3, block_size=block_size).max() < 1e-3


@both
def test_compiled_as_one_piece(checkpoint, name):
    """Inductor must then keep the operations that write the caches, and their order."""
    assert errors_of(checkpoint(name), compilation_config={"splitting_ops": []}).max() < 1e-3


def test_the_triton_kernels_run_a_whole_engine(tmp_path):
    one_layer = {"num_hidden_layers": 1, "compress_ratios": [4], "index_topk": 2}
    folder = save_checkpoint((FAMILY, FIELDS | one_layer), tmp_path)
    with small_llm(folder, platform="triton") as llm:
        (output,) = run(llm, prompts_of(14), sampled(3, seed=0, logprobs=2, prompt_logprobs=1))
    assert logprob_errors(folder, output).max() < 1e-3


@both
@pytest.mark.parametrize("mode", [0, 3])
def test_mtp_draft_logits_match_transformers_layers(with_mtp, name, mode):
    folder = with_mtp[name]
    (long,) = (x["prompt_token_ids"] for x in prompts_of(80))
    prompts = [{"prompt_token_ids": x} for x in (long, [*long[:68], 5, 6], [3])]
    drafting = MTP | {"num_speculative_tokens": 3}
    with speculating(folder, drafting, compilation_config=mode) as llm:
        seen = watch_drafts(llm)
        fill_kv_cache_with_nan(llm)
        run(llm, prompts[0], greedy(1))
        run(llm, prompts, sampled(20, seed=1, temperature=9))
        assert metric(llm, "prefix_cache_hits") > 0
        assert metric(llm, "spec_decode_num_accepted_tokens") > 0
    for known, drafted, logits in random.Random(0).sample(seen, 10):
        if name == "deepseek-v4":
            expected = mtp_draft_logits(folder, known, drafted[:-1])[None]
        else:
            expected = reference_draft_logits(folder, MTP, known, drafted)
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("compilation", [0, FUSED])
def test_the_published_layout_matches_its_dequantized_weights(packed, compilation):
    plain, folder = packed
    options = {"quantize_activations": False, "compilation_config": compilation}
    assert errors_of(folder, plain, **options).max() < 1e-3


@both
@pytest.mark.parametrize(
    "options",
    [
        {"kv_cache_dtype": "fp8"},
        {"quantization": "fp8"},
        pytest.param({"dtype": "bfloat16", "compilation_config": 3}, marks=pytest.mark.gpu),
    ],
)
def test_rounding_costs_little(checkpoint, name, options):
    """Contexts are short, since a rounding may select other keys, and these models select few."""
    if name == "deepseek-v3.2" and "quantization" in options:
        options = options | {"quantize_activations": False}
    assert 0 < errors_of(checkpoint(name), lengths=(3, 5), **options).median() < 0.25


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("deepseek-v3.2", ["q_b_proj", "o_proj", "wk", "wq_b", "weights_proj"]),
        ("deepseek-v4", ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj", "weights_proj"]),
    ],
)
def test_adapters_match_peft(checkpoint, tmp_path, name, targets):
    folder = checkpoint(name)
    adapter = save_adapter(folder, tmp_path, r=4, target_modules=targets)
    with small_llm(folder, enable_lora=True) as llm:
        outputs = run(llm, prompts_of(70, 9), WITH_LOGPROBS, lora_request=[adapter, None])
    assert max(error_against_peft(folder, output) for output in outputs) < 1e-3


@both
def test_a_trainers_weights_replace_dummy_ones_after_sleep(checkpoint, name):
    folder = checkpoint(name)
    with small_llm(folder, load_format="dummy", enable_sleep_mode=True) as llm:
        run(llm, prompts_of(70), greedy(2))
        llm.sleep(2)
        llm.wake_up()
        llm.load_weights(reference_model(folder).state_dict())
        (output,) = run(llm, prompts_of(70), WITH_LOGPROBS)
    assert logprob_errors(folder, output).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "buffer"),
    [
        ("deepseek-v4", "tid2eid"),
        ("deepseek-v3.2", "e_score_correction_bias"),
        ("gemma4-edge", "layer_scalar"),
    ],
)
def test_a_trainers_parameters_are_enough_once_no_buffer_is_a_dummy(checkpoint, name, buffer):
    folder = checkpoint(name)
    trainer = reference_model(folder)

    def run_after_sleep(llm):
        llm.sleep(2)
        llm.wake_up()
        llm.load_weights(trainer.named_parameters())
        return run(llm, prompts_of(40), WITH_LOGPROBS)[0]

    with small_llm(folder, load_format="dummy", enable_sleep_mode=True) as llm:
        with pytest.raises(RuntimeError, match=f"lacks the weight .*{buffer}"):
            run_after_sleep(llm)
        llm.load_weights(trainer.state_dict())
        assert logprob_errors(folder, run_after_sleep(llm)).max() < 1e-3


def test_a_dspark_drafter_is_skipped_and_cannot_serve_as_mtp(checkpoint, tmp_path):
    """DeepSeek-V4-Flash-0731 has one under `mtp.`, and its config still counts one MTP layer."""
    folder = shutil.copytree(checkpoint("deepseek-v4"), tmp_path / "v4")
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"mtp.0.main_norm.weight": torch.ones(64)}, path)
    assert errors_of(folder, checkpoint("deepseek-v4"), lengths=(9,)).max() < 1e-3
    with pytest.raises(ValueError, match="such as DSpark"):
        small_llm(folder, speculative_config=MTP)


def test_a_kv_connector_keeps_the_indexers_keys(checkpoint):
    folder = checkpoint("deepseek-v3.2")
    extra = {"cpu_bytes_to_use": 2**22}
    connector = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    with small_llm(folder, kv_transfer_config=connector | {"kv_role": "kv_both"}) as llm:
        run(llm, prompts_of(70), greedy(2))
        llm.reset_prefix_cache()
        fill_kv_cache_with_nan(llm)
        (output,) = run(llm, prompts_of(70), greedy(5, logprobs=2))
    assert output.num_cached_tokens == 64
    assert logprob_errors(folder, output).max() < 1e-3


def test_v32_on_two_ranks(checkpoint, with_mtp):
    cases = [(checkpoint("deepseek-v3.2"), split) for split in (TENSORS, STAGES, EXPERTS)]
    launch(2, *cases, (with_mtp["deepseek-v3.2"], TENSORS | {"speculative_config": MTP}))


def test_v4_on_two_ranks(checkpoint, with_mtp, packed):
    folder = checkpoint("deepseek-v4")
    cases = [
        *((folder, split) for split in (TENSORS, STAGES, EXPERTS)),
        (folder, STAGES | {"compilation_config": FUSED}),
        (packed[1], TENSORS | {"quantize_activations": False}),
        (packed[1], TENSORS | {"quantize_activations": False, "enable_expert_parallel": True}),
        (with_mtp["deepseek-v4"], TENSORS | {"speculative_config": MTP}),
    ]
    launch(2, *((model, options | {"snapshots": True}) for model, options in cases))


def test_v4_on_four_ranks(checkpoint):
    """With a layer a stage, the first has no paged cache at all."""
    splits = (TENSORS | STAGES, {"pipeline_parallel_size": 4})
    launch(4, *((checkpoint("deepseek-v4"), split | {"snapshots": True}) for split in splits))


def test_ranks_cannot_share_a_group_of_heads(checkpoint):
    with pytest.raises(ValueError, match="4 ranks cannot share 2 groups of attention heads"):
        model = meta_model(checkpoint("deepseek-v4"))
        shard_compressed_attention(model, RankGroup((0, 1, 2, 3), 0), None)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("deepseek-v4", {"enable_prompt_embeds": True}, "enable_prompt_embeds"),
        ("deepseek-v4", {"attention_backend": "flex"}, "cannot read a cache of latents"),
        ("deepseek-v4", {"speculative_config": MTP}, "it has no layer for that"),
        ("deepseek-v4", {"hf_overrides": {"o_groups": 3}}, "cannot form 3 o_groups"),
        ("deepseek-v4", {"hf_overrides": {"layer_types": []}}, "each of its 4 layers"),
        ("deepseek-v4", {"hf_overrides": {"sliding_window": 0}}, "sliding_window"),
        ("deepseek-v3.2", {"hf_overrides": {"index_topk": 5000}}, "index_topk"),
        ("deepseek-v3.2", {"hf_overrides": {"index_topk_freq": 4}}, "index_topk_freq=4"),
        ("deepseek-v3.2", {"hf_overrides": {"indexer_rope_interleave": True}}, "interleave=True"),
        ("deepseek-v3.2", {"batch_invariant": True}, "batch_invariant"),
    ],
)
def test_refusals(checkpoint, name, arguments, message):
    with pytest.raises(ValueError, match=message):
        small_llm(checkpoint(name), **arguments)


def test_the_memory_floor_counts_only_the_entries_that_are_read(checkpoint):
    with small_llm(checkpoint("deepseek-v4")) as llm:
        step = decode_step_bytes(llm, batch_size=2, context=240)
    selected, index_keys, heavily_compressed = 6 * 32, 60 * 16, 10 * 32
    assert step.kv_cache == 2 * 4 * (2 * (selected + index_keys) + heavily_compressed)
    assert step.recurrent_state == 2 * 4 * 4 * 11 * 32
