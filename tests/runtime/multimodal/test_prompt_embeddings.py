import pytest
import torch

from stepgraph import EmbedsPrompt
from tests.checkpoints import reference_model
from tests.engines import greedy, metric, prompts_of, run, small_llm, tokens_of
from tests.runtime.speculation.drafters import speculating

EMBEDS = {"enable_prompt_embeds": True}


def noise(length, seed=0):
    return 0.2 * torch.randn(length, 64, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def error_against_transformers(folder, rows, output):
    model, completion = reference_model(folder), output.outputs[0]
    later = model.get_input_embeddings()(torch.tensor(completion.token_ids[:-1]))
    logits = model(inputs_embeds=torch.cat([rows, later])[None]).logits[0, len(rows) - 1 :]
    expected = logits.log_softmax(-1).gather(1, torch.tensor(completion.logprobs.token_ids).long())
    return (torch.tensor(completion.logprobs.logprobs) - expected).abs().max()


@pytest.fixture(scope="module")
def engine(tiny):
    with small_llm(tiny, **EMBEDS) as llm:
        yield llm


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "granitemoe", "gpt2", "olmo2"])
def test_beside_token_prompts_through_chunks_and_preemption_they_match_transformers(
    checkpoint, name
):
    folder, (ids,) = checkpoint(name), prompts_of(45)
    embedded = reference_model(folder).get_input_embeddings()(torch.tensor(ids["prompt_token_ids"]))
    rows = [noise(90), embedded.detach(), noise(1, 1), noise(46, 2)]
    prompts = [EmbedsPrompt(prompt_embeds=rows[0]), ids, *({"prompt_embeds": x} for x in rows[2:])]
    blocks = 26 if name == "gemma2" else 13
    with small_llm(folder, num_gpu_blocks_override=blocks, **EMBEDS) as llm:
        outputs = run(llm, prompts, greedy(12, logprobs=2))
        assert metric(llm, "num_preemptions")
    for given, output in zip(rows, outputs, strict=True):
        assert error_against_transformers(folder, given, output) < 1e-3


def test_the_prefix_cache_is_keyed_by_the_embeddings(engine, tiny):
    def cached(prompt):
        (output,) = run(engine, prompt, greedy(3, logprobs=0))
        if "prompt_embeds" in prompt:
            rows = prompt["prompt_embeds"].reshape(-1, 64)
            assert error_against_transformers(tiny, rows, output) < 1e-3
        return output.num_cached_tokens

    rows, forked = noise(60), torch.cat([noise(60)[:40], noise(20, 1)])
    prompts = [{"prompt_embeds": x} for x in (rows, rows[None], forked, noise(60, 2))]
    assert list(map(cached, [*prompts, {"prompt_token_ids": [0] * 60}])) == [0, 48, 32, 0, 0]


def test_the_placeholders_are_not_penalized(engine):
    params = greedy(1, logit_bias={0: 50.0}, repetition_penalty=1000)
    assert tokens_of(run(engine, {"prompt_embeds": noise(5)}, params)) == [[0]]


def test_drafts_leave_the_output_alone(engine, setup):
    arguments = [{"prompt_embeds": noise(70)}, {"prompt_embeds": noise(3, 1)}], greedy(20)
    with speculating(*setup("eagle3"), **EMBEDS) as llm:
        assert tokens_of(run(llm, *arguments)) == tokens_of(run(engine, *arguments))


def test_bad_embeddings_are_refused(engine, llm):
    for target, rows, params, message in [
        (llm, noise(3), greedy(), "enable_prompt_embeds=True"),
        (engine, noise(3)[:, :9], greedy(), "rows of 9, and the model of 64"),
        (engine, noise(3)[0], greedy(), r"a tensor \[tokens, size\]"),
        (engine, noise(3).int(), greedy(), "tensor of floats"),
        (engine, noise(0), greedy(), "is empty"),
        (engine, noise(256), greedy(), "no room for output"),
        (engine, noise(3) * torch.nan, greedy(), "holds NaN"),
        (engine, noise(3), greedy(prompt_logprobs=0), "needs token ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(target, {"prompt_embeds": rows}, params)
