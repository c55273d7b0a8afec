"""A verifier hides a drafter that is wired wrongly, so these look at the drafts themselves."""

import pytest
import torch

from stepgraph import compilation_counter
from stepgraph.compile.passes import PASSES
from stepgraph.runtime.speculation.drafter import Drafter
from tests.engines import (
    engine_of,
    fill_kv_cache_with_nan,
    graphs_of,
    greedy,
    metric,
    prompts_of,
    run,
    sampled,
    tokens_of,
)
from tests.marks import slow
from tests.runtime.speculation.drafters import acceptance, reference_draft_logits, speculating


def draft_of(llm):
    return engine_of(llm).task.context.wiring.draft


def watch_drafts(llm):
    """Collects the known tokens, the drafts, and the last forward's logits of each full row."""
    engine, seen = engine_of(llm).core, []
    (drafter,) = [x for x in engine.features if isinstance(x, Drafter)]
    state = engine.runner.state
    draft, columns = drafter.before_forward, len(draft_of(llm).model.lm_head.weight)
    limits = engine_of(llm).plan.limits
    count = limits.verify_query_len - 1 if limits.parallel_drafting else 1
    buffer = getattr(drafter, "_own_logits", engine.runner.buffers.logits)

    def watching(step, scheduler):
        draft(step, scheduler)
        is_active = scheduler.active_row_mask(step)
        for row, slot in enumerate(step.slots.tolist()):
            if is_active[row] and step.query_lens[row] == step.decode_query_len > 1:
                known = int(state.length[slot])
                tokens = state.tokens[slot, : known + step.decode_query_len - 1].tolist()
                logits = buffer[row * count : (row + 1) * count, :columns].cpu().clone()
                seen.append((tokens[:known], tokens[known:], logits))

    drafter.before_forward = watching
    engine.runner._drafting = None  # within the step's own graph, the target overwrites the logits
    return seen


def assert_logits_match(seen, target, drafting):
    assert seen
    for known, drafted, logits in seen:
        expected = reference_draft_logits(target, drafting, known, drafted)
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "mode", "drafts"),
    [
        ("draft_model", 0, 3),
        slow("draft_model", 3, 1),
        ("eagle", 0, 3),
        ("eagle3", 0, 3),
        slow("eagle3", 3, 3),
        ("eagle3-speculators", 0, 1),
        ("pard-other-vocabulary", 0, 3),
        slow("pard", 0, 1),
        slow("pard", 3, 4),
        slow("other-vocabulary", 0, 3),
        ("peagle", 0, 3),
        slow("peagle", 3, 4),
        slow("peagle-speculators", 0, 1),
        slow("peagle-speculators", 0, 5),
        ("mtp", 0, 3),
        slow("mtp-glm4-moe", 0, 3),
        pytest.param("mtp-glm4-moe", 3, 1, marks=pytest.mark.gpu),
        ("mtp-qwen3.5-moe", 0, 2),
        slow("mtp-qwen3.5-moe", 3, 2),
        slow("mtp-qwen3.5", 0, 3),
        slow("mtp-qwen3-next", 0, 1),
    ],
)
def test_draft_logits_match_plain_pytorch(setup, name, mode, drafts):
    """Through chunks, prefix hits that end in another token, preemption, and back-offs."""
    target, drafting = setup(name)
    (long,) = (x["prompt_token_ids"] for x in prompts_of(80))
    prompts = [{"prompt_token_ids": x} for x in (long, [*long[:32], 5, 6], [3], long[:64])]
    params = [
        sampled(n, seed=n, temperature=temperature)
        for n, temperature in ((20, 9), (9, 0), (40, 4), (22, 1))
    ]
    compiling = {"mode": mode, "pass_config": dict.fromkeys(PASSES, mode > 0)}
    options = {"compilation_config": compiling, "block_size": 4, "num_gpu_blocks_override": 34}
    with speculating(target, drafting | {"num_speculative_tokens": drafts}, **options) as llm:
        seen, draft_policy = watch_drafts(llm), engine_of(llm).core.scheduler.draft_policy
        steps, next_query_len = iter(range(1000)), draft_policy.next_query_len

        def backing_off_at_times(*arguments):
            draft_policy._backoff_steps = (
                5 if next(steps) % 12 == 7 else draft_policy._backoff_steps
            )
            return next_query_len(*arguments)

        draft_policy.next_query_len = backing_off_at_times
        fill_kv_cache_with_nan(llm)
        if name.startswith("mtp-qwen"):  # a hit needs a snapshot, which this leaves at 64 tokens
            run(llm, prompts[0], greedy(1))
            prompts[1] = {"prompt_token_ids": [*long[:68], 5, 6]}
        run(llm, prompts, params)
        assert metric(llm, "num_preemptions") * metric(llm, "prefix_cache_hits") > 0
        assert acceptance(llm)[1][-1] > 0
    assert len(seen) > 10
    assert_logits_match(seen, target, drafting)


@pytest.mark.parametrize(
    "name", ["mtp-qwen3.5-moe", slow("eagle3"), slow("pard"), slow("peagle"), "ngram"]
)
def test_a_verify_step_is_one_graph_with_its_drafting(setup, name):
    results = []
    for is_joined in (True, False):
        with speculating(*setup(name)) as llm:
            if not is_joined:
                engine_of(llm).core.runner._drafting = None
            params = sampled(40, seed=0, temperature=30, allowed_token_ids=[5, 6, 7])
            tokens = tokens_of(run(llm, prompts_of(9, 30), [params, sampled(40, temperature=30)]))
            results.append((tokens, acceptance(llm)))
            parts = {key.part for key in graphs_of(llm) if key.decode_query_len > 1}
            assert (parts == {""}) == is_joined
    assert results[0] == results[1]
    assert results[0][1][1][0] > 0


@pytest.mark.parametrize("name", ["qwen3", "deepseek-v3"])
def test_a_model_that_drafts_for_itself_is_always_right(checkpoint, name):
    params = [greedy(30), sampled(50, seed=1), sampled(9, temperature=0.5)]
    with speculating(checkpoint(name), {"model": checkpoint(name)}, max_num_seqs=2) as llm:
        for _ in range(2):
            run(llm, prompts_of(100, 1, 40), params)
        drafted, accepted = acceptance(llm)
    assert drafted == sum(accepted) > 100


@pytest.mark.parametrize(
    ("name", "embedding", "head"),
    [("mtp", 1, 1), ("eagle", 1, 1), ("eagle3", 1, 0), ("eagle3-speculators", 0, 0)],
)
def test_weights_that_are_the_targets_share_its_storage(setup, name, embedding, head):
    target, drafting = setup(name)
    with speculating(target, drafting if name == "mtp" else {"model": drafting["model"]}) as llm:
        ours, theirs = draft_of(llm).model, engine_of(llm).model
        assert draft_of(llm).method == drafting["method"]
    assert (
        ours.embed_tokens.weight.data_ptr() == theirs.embed_tokens.weight.data_ptr()
    ) == embedding
    assert (ours.lm_head.weight.data_ptr() == theirs.lm_head.weight.data_ptr()) == head


@pytest.mark.slow
def test_a_warm_start_compiles_neither_model(setup, capsys):
    options = {"compilation_config": {"pass_config": dict.fromkeys(PASSES, True)}, "block_size": 4}
    speculating(*setup("eagle3"), **options).close()
    with compilation_counter.expect(num_models_seen=2, num_graphs_seen=0):
        llm = speculating(*setup("eagle3"), **options)
    with llm:
        run(llm, prompts_of(9), sampled(30, temperature=30))
        assert acceptance(llm)[1][0] > 0
        llm.explain()
    assert "method eagle3" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "name",
    [
        slow("eagle3"),
        *(
            pytest.param(x, marks=pytest.mark.gpu)
            for x in ("mtp", "peagle", "pard-other-vocabulary")
        ),
    ],
)
def test_the_triton_kernels_draft_and_verify(setup, name):
    results = []
    for platform in ("triton", "torch"):
        with speculating(*setup(name), platform=platform, depth=1) as llm:
            tokens = tokens_of(run(llm, prompts_of(3), sampled(7, seed=0, temperature=30)))
            results.append((tokens, acceptance(llm)))
    assert results[0] == results[1]
    assert results[0][1][1][0] > 0


@pytest.mark.slow
def test_a_quantized_targets_head_drafts_from_an_fp8_lm_head(setup):
    options = {"platform": "triton", "quantization": "fp8", "quantize_activations": False}
    with speculating(*setup("mtp-qwen3.5"), depth=1, dtype="float16", **options) as llm:
        head, target = draft_of(llm).model, engine_of(llm).task.context.causal_lm
        assert head.lm_head.quantized.data.itemsize == 1
        assert target.lm_head.quantized is None
        hidden = target.lm_head.weight[:3] * 10
        rounded, exact = hidden.new_empty((2, 3, len(target.lm_head.weight)))
        head.logits(hidden, rounded)
        target.logits(hidden, exact)
        assert 0 < (rounded - exact).float().norm() < 0.04 * exact.float().norm()
        run(llm, prompts_of(3), sampled(7, seed=0, temperature=30))
        assert acceptance(llm)[1][0] > 0


def test_more_drafts_than_a_recurrent_layer_can_roll_back_are_refused(checkpoint):
    drafting = {"method": "ngram", "num_speculative_tokens": 16}
    with pytest.raises(ValueError, match="num_speculative_tokens can be at most 15"):
        speculating(checkpoint("granite-h-dense"), drafting)
