"""GLM-4 MoE, Ministral 3 and Gemma 4 under the engine's features."""

import pytest

from tests.checkpoints import SLOW_VARIANTS, logprob_errors, save_checkpoint
from tests.compile.conftest import traced_pieces, without_inductor  # noqa: F401
from tests.compile.test_passes import assert_fused_model_matches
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
from tests.runtime.distributed.ranks import EXPERTS, STAGES, TENSORS, launch
from tests.runtime.lora.adapters import error_against_peft, save_adapter
from tests.runtime.speculation.drafters import save_with_prediction_layer

pytestmark = pytest.mark.slow

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "back_off": False}


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((name, None) for name in SLOW_VARIANTS),
        *((name, "ngram") for name in ("glm4-moe", "gemma4-edge", "gemma4-moe")),
        ("gemma4-edge", "draft_model"),
    ],
)
def test_chunks_prefix_hits_preemptions_forks_and_drafts(checkpoint, name, method):
    folder = checkpoint(name)
    (shared,), tails = prompts_of(50), prompts_of(3, 30, 11, seed=1)
    prompts = [{key: shared[key] + tail[key] for key in tail} for tail in tails]
    params = sampled(24, n=2, seed=1, temperature=9, logprobs=2, allowed_token_ids=[5, 6, 7])
    drafting = {"ngram": NGRAM, "draft_model": {"model": folder, "back_off": False}}.get(method)
    has_groups = name.startswith("gemma4") and method != "draft_model"
    small = {"block_size": 4, "max_num_batched_tokens": 24, "speculative_config": drafting}
    with small_llm(folder, num_gpu_blocks_override=56 if has_groups else 34, **small) as llm:
        run_ahead(llm)
        fill_kv_cache_with_nan(llm)
        outputs = run(llm, prompts, params)
        assert metric(llm, "num_preemptions") > 0
        assert metric(llm, "prefix_cache_hits") > 0
        assert method is None or metric(llm, "spec_decode_num_accepted_tokens") > 0
    assert [len(x.token_ids) for output in outputs for x in output.outputs] == [24] * 6
    assert max(logprob_errors(folder, output).max() for output in outputs) < 1e-3


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("glm4-moe", [3, 12, 4, 4, 2]),
        ("ministral3", [3, 12, 6, 6, 0]),
        ("gemma4-edge", [6, 37, 12, 0, 0]),
        ("gemma4-moe", [4, 20, 8, 0, 0]),
    ],
)
def test_the_passes_fuse_it(checkpoint, capsys, name, counts):
    """The counts are of RoPEs, projections, norms, residuals and experts' sums."""
    assert_fused_model_matches(checkpoint(name), capsys, None, counts)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("glm4-moe", ATTENTION),
        ("ministral3", "all-linear"),
        ("gemma4-edge", "all-linear"),
        ("gemma4-edge", ["embed_tokens", "embed_tokens_per_layer"]),
        ("gemma4-moe", r".*\.(self_attn|mlp)\.\w+_proj"),
    ],
)
def test_adapters_match_peft(checkpoint, tmp_path, name, targets):
    folder = checkpoint(name)
    adapter = save_adapter(folder, tmp_path, r=4, target_modules=targets)
    with small_llm(folder, enable_lora=True) as llm:
        params = greedy(5, logprobs=2, prompt_logprobs=2)
        outputs = run(llm, prompts_of(70, 9), params, lora_request=[adapter, None])
    assert max(error_against_peft(folder, output) for output in outputs) < 1e-3


@pytest.mark.parametrize(
    "name",
    ["gemma4-edge", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("glm4-moe", "gemma4-moe"))],
)
def test_the_triton_kernels_decode_and_verify(checkpoint, name):
    params = sampled(4, seed=0, logprobs=2, allowed_token_ids=[5, 6])
    prompt = {"prompt_token_ids": [5, 6] * 12}
    with small_llm(checkpoint(name), platform="triton", speculative_config=NGRAM) as llm:
        (output,) = run(llm, prompt, params)
        assert metric(llm, "spec_decode_num_draft_tokens") > 0
    assert logprob_errors(checkpoint(name), output).max() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", SLOW_VARIANTS)
def test_compiled(checkpoint, name, dtype):
    """In bfloat16 the median, because a rounding may send a token to another expert."""
    with small_llm(checkpoint(name), dtype=dtype, compilation_config=3) as llm:
        (output,) = run(llm, prompts_of(100), greedy(10, logprobs=2, prompt_logprobs=2))
    errors = logprob_errors(checkpoint(name), output)
    assert errors.max() < 1e-3 if dtype == "float32" else errors.median() < 0.15


def test_glm_and_ministral_on_two_ranks(checkpoint, tmp_path):
    glm = checkpoint("glm4-moe")
    with_mtp = save_with_prediction_layer(tmp_path, "glm4-moe")
    launch(
        2,
        *((glm, split) for split in (TENSORS, STAGES, EXPERTS)),
        (with_mtp, TENSORS | {"speculative_config": {"method": "mtp", "back_off": False}}),
        (checkpoint("ministral3"), TENSORS),
    )


def test_gemma4_on_two_ranks(checkpoint, tmp_path):
    family, fields = SLOW_VARIANTS["gemma4-edge"]
    layer_types = ["sliding_attention", "full_attention"] * 4
    late_sharing = {"num_hidden_layers": 8, "layer_types": layer_types, "num_kv_shared_layers": 2}
    staged = save_checkpoint((family, fields | late_sharing), tmp_path)
    experts = checkpoint("gemma4-moe")
    two_groups = TENSORS | {"num_gpu_blocks_override": 10}
    launch(
        2,
        (checkpoint("gemma4-edge"), two_groups),
        (staged, STAGES),
        (experts, STAGES),
        (experts, two_groups),
        (experts, EXPERTS | {"num_gpu_blocks_override": 15}),
    )
