"""Whole engines with random settings answer random requests as transformers would.

Every token is checked against transformers' logits for the tokens before it, so a close call
between two tokens cannot fail a run.
"""

import collections
import dataclasses
import functools
import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from stepgraph import SamplingParams
from stepgraph.runtime.cache.coordinator import KVCacheCoordinator
from stepgraph.runtime.long_rope.factors import LongRopeScheduler
from stepgraph.runtime.scheduler.scheduler import Scheduler
from tests.checkpoints import EOS, VOCAB_SIZE, save_checkpoint, tokenizer
from tests.engines import metric, run, run_ahead, small_llm
from tests.runtime.long_rope.test_long_rope import LONG_ROPE, SMALL
from tests.runtime.sampling.reference import processed_logprobs

MAX_MODEL_LEN = 48
SHORT_CONTEXT = 24
TOLERANCE = 2e-3
WORDS = [" the", " and", " of", " told", "s"]
"""Requests that may draw only these repeat themselves, so that drafts and stop strings hit."""

_SHORT = {"original_max_position_embeddings": SHORT_CONTEXT}
OWN_CHECKPOINTS = {"long-rope": ("phi3", SMALL | _SHORT | {"rope_parameters": LONG_ROPE | _SHORT})}
CACHE_GROUPS = {"qwen2-window": 3, "gemma2": 3, "gemma3": 3, "cohere2": 3, "qwen2-moe": 3}
QUICK_FAMILIES = ["qwen3", "qwen2-window", "long-rope", "gpt2", "mistral", "deepseek-v3"]
ALL_FAMILIES = [*QUICK_FAMILIES, "llama-yarn", "opt", "gemma2", "gemma3", "cohere2", "qwen2-moe"]


@dataclasses.dataclass
class Case:
    """An engine's settings, and the calls that it answers in turn."""

    family: str
    arguments: dict
    drafts: str | None
    steps_in_flight: int
    calls: list[list[tuple[list[int], SamplingParams, int]]]
    """Each request is a prompt, its parameters and its priority."""


@st.composite
def cases(draw, families):
    # One seed draws the rest: hypothesis's own lists would spend a short run on near repeats.
    chance = random.Random(draw(st.integers(0, 2**32)))
    family = chance.choice(families)
    block_size = chance.choice([1, 3, 4, 8, 16])
    step_size = chance.choice([7, 16, 33, MAX_MODEL_LEN, 128])
    one_context = -(-MAX_MODEL_LEN // block_size) * CACHE_GROUPS.get(family, 1)
    arguments = {
        "max_model_len": MAX_MODEL_LEN,
        "block_size": block_size,
        "max_num_batched_tokens": step_size,
        "max_num_seqs": chance.choice([2, 4, 7]),
        "num_gpu_blocks_override": int(one_context * chance.choice([1, 1, 1.4, 8])),
        "enable_chunked_prefill": step_size < MAX_MODEL_LEN or chance.random() < 0.5,
        "enable_prefix_caching": chance.random() < 0.8,
    }
    stems = [chance.choices(range(2, VOCAB_SIZE), k=MAX_MODEL_LEN + 1) for _ in range(2)]
    calls = [[random_request(chance, stems) for _ in range(count)] for count in (4, 2)]
    drafts = chance.choice([None, None, "ngram", "suffix", "draft_model"])
    return Case(family, arguments, drafts, chance.choice([1, 3]), calls)


def random_request(chance, stems):
    def sometimes(*values):
        return chance.choice(values) if chance.random() < 0.3 else None

    length = chance.choice([chance.randint(1, 26), chance.randint(1, MAX_MODEL_LEN - 1)])
    fields = {
        "n": sometimes(2, 3),
        "max_tokens": chance.choice([1, 6, 12, 18]),
        "temperature": chance.choice([0, 0, 0.8]),
        "seed": sometimes(0, 7),
        "top_k": chance.choice([2, 5]),
        "repetition_penalty": sometimes(0.7, 1.5),
        "frequency_penalty": sometimes(-0.5, 0.8),
        "presence_penalty": sometimes(-1.0, 1.0),
        "logprobs": chance.choice([None, 0, 3]),
        "prompt_logprobs": sometimes(0, 2),
    }
    if chance.random() < 0.1:
        length = chance.choice([length, MAX_MODEL_LEN, MAX_MODEL_LEN + 1])
        fields |= {"max_tokens": 0, "prompt_logprobs": 1}
    elif chance.random() < 0.5:
        fields["allowed_token_ids"] = word_ids() + [EOS] * chance.randint(0, 1)
        fields["stop_token_ids"] = sometimes(word_ids()[:1])
        fields["stop"] = sometimes(["d of", "s t"], ["the the", "ss", "old"])
        if not fields["stop"]:
            fields["min_tokens"] = sometimes(fields["max_tokens"] // 2)
    shared = chance.choice([length, chance.randint(0, length)])
    prompt = chance.choice(stems)[:shared] + chance.choices(word_ids(), k=length - shared)
    return prompt, SamplingParams(**fields), chance.randint(0, 1)


@functools.cache
def word_ids():
    return tokenizer().encode("".join(WORDS), add_special_tokens=False)


class Reference:
    """A checkpoint, and transformers' model of it."""

    def __init__(self, family, folder):
        self.folder = folder
        self._has_long_rope = family == "long-rope"
        self._model = AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", experts_implementation="eager"
        )

    @torch.no_grad()
    def logits(self, tokens):
        return self._model(torch.tensor([tokens])).logits[0]

    def logits_while_generating(self, tokens):
        """Row i is from a forward over just the first i + 1 tokens."""
        logits = self.logits(tokens)
        if self._has_long_rope:
            logits[:SHORT_CONTEXT] = self.logits(tokens[:SHORT_CONTEXT])
        return logits


@pytest.fixture(scope="module")
def references(checkpoint, tmp_path_factory):
    @functools.cache
    def reference(family):
        if family in OWN_CHECKPOINTS:
            folder = save_checkpoint(OWN_CHECKPOINTS[family], tmp_path_factory.mktemp(family))
            return Reference(family, folder)
        return Reference(family, checkpoint(family))

    return reference


def check_case(case, reference, seen):
    """`seen` counts what the engine went through."""
    drafts = None
    if case.drafts:
        drafts = {"method": case.drafts, "back_off": False}
        if case.drafts == "draft_model":
            drafts["model"] = reference.folder
        else:
            drafts |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    with small_llm(reference.folder, speculative_config=drafts, **case.arguments) as llm:
        run_ahead(llm, case.steps_in_flight)  # on a CPU the host never runs ahead
        for call in case.calls:
            prompts, params, priorities = zip(*call, strict=True)
            requests = [{"prompt_token_ids": prompt} for prompt in prompts]
            outputs = run(llm, requests, params, priority=priorities)
            for prompt, own_params, output in zip(prompts, params, outputs, strict=True):
                check_output(reference, prompt, own_params, output)
                seen.update(type(x.stop_reason).__name__ for x in output.outputs)
        assert metric(llm, "kv_cache_usage_perc") == 0
        for name in ("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens"):
            seen[name] += metric(llm, name)


def check_output(reference, prompt, params, output):
    assert output.prompt_token_ids == prompt
    assert [completion.index for completion in output.outputs] == list(range(params.n))
    if params.prompt_logprobs is None:
        assert output.prompt_logprobs is None
    elif len(prompt) > 1:
        read = prompt[:-1] if params.max_tokens == 0 else prompt
        logits = reference.logits(read)[: len(prompt) - 1]
        check_logprobs(output.prompt_logprobs, logits, prompt[1:], params.prompt_logprobs)
    for completion in output.outputs:
        check_ending(prompt, params, completion)
        tokens = completion.token_ids
        if not tokens:
            continue
        logits = reference.logits_while_generating(prompt + tokens[:-1])[len(prompt) - 1 :]
        check_choices(logits, prompt, tokens, params)
        if params.logprobs is None:
            assert completion.logprobs is None
        else:
            check_logprobs(completion.logprobs, logits, tokens, params.logprobs)


def check_choices(logits, prompt, tokens, params):
    unsampled = dataclasses.replace(params, temperature=0)
    candidates = params.top_k if params.temperature else 1
    for position, token in enumerate(tokens):
        scores = processed_logprobs(logits[position], prompt, tokens[:position], unsampled)
        assert scores[token] > scores.topk(candidates).values[-1] - TOLERANCE


def check_logprobs(logprobs, logits, tokens, alternatives):
    expected = logits.log_softmax(-1)
    ids = torch.tensor(logprobs.token_ids).long()
    assert ids[:, 0].tolist() == tokens
    np.testing.assert_allclose(logprobs.logprobs, expected.gather(1, ids), atol=TOLERANCE)
    best = expected.topk(alternatives).values
    np.testing.assert_allclose(logprobs.logprobs[:, 1:], best, atol=TOLERANCE)


def check_ending(prompt, params, completion):
    """It ends at the first token that calls for an end, and not before."""
    tokens = completion.token_ids
    endings = [ending_after(prompt, params, tokens[:count]) for count in range(len(tokens) + 1)]
    assert endings[:-1] == [None] * len(tokens)
    assert endings[-1] is not None
    finish_reason, stop_reason, text = endings[-1]
    assert (completion.finish_reason, completion.stop_reason) == (finish_reason, stop_reason)
    if params.allowed_token_ids:  # other tokens may be parts of characters
        assert completion.text == text


def ending_after(prompt, params, tokens):
    """The finish reason, stop reason and text of a completion that must end here, or None."""
    if tokens and tokens[-1] == EOS:
        return "stop", None, tokenizer().decode(tokens[:-1])
    if tokens and tokens[-1] in (params.stop_token_ids or ()):
        return "stop", tokens[-1], tokenizer().decode(tokens[:-1])
    text = tokenizer().decode(tokens)
    if found := [stop for stop in params.stop or () if stop in text]:
        first = min(found, key=lambda stop: text.index(stop) + len(stop))
        return "stop", first, text[: text.index(first)]
    if len(tokens) == params.max_tokens or len(prompt) + len(tokens) == MAX_MODEL_LEN:
        return "length", None, text
    return None


def check_random_engines(references, families, count, random_seed=30):
    seen = collections.Counter()

    @seed(random_seed)
    @settings(
        max_examples=count,
        phases=[Phase.generate],  # a smaller seed is no smaller case
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(families))
    def check(case):
        check_case(case, references(case.family), seen)

    check()
    return seen


@pytest.mark.parametrize(
    ("families", "count", "random_seed"),
    [
        pytest.param(QUICK_FAMILIES, 30, 30, id="quick"),
        # Several short runs, so that xdist can spread them over its workers.
        *(
            pytest.param(ALL_FAMILIES, 15, n, id=f"all-{n}", marks=pytest.mark.slow)
            for n in range(8)
        ),
    ],
)
def test_random_engines_answer_as_transformers_would(references, families, count, random_seed):
    seen = check_random_engines(references, families, count, random_seed)
    events = ["num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens"]
    assert [name for name in [*events, "int", "str"] if not seen[name]] == []


def free_window_blocks_early(monkeypatch):
    remove_skipped_blocks = KVCacheCoordinator.remove_skipped_blocks
    monkeypatch.setattr(
        KVCacheCoordinator,
        "remove_skipped_blocks",
        lambda self, sequence, position: remove_skipped_blocks(self, sequence, position + 4),
    )


def share_blocks_between_rope_factors(monkeypatch):
    hashes = KVCacheCoordinator._hashes

    def ignoring_factors(self, sequence, tokens):
        return hashes(self, dataclasses.replace(sequence, long_rope=False), tokens)

    monkeypatch.setattr(KVCacheCoordinator, "_hashes", ignoring_factors)


def keep_short_factors_for_good(monkeypatch):
    monkeypatch.setattr(LongRopeScheduler, "schedule", Scheduler.schedule)


@pytest.mark.parametrize(
    ("plant", "family"),
    [
        (keep_short_factors_for_good, "long-rope"),
        pytest.param(share_blocks_between_rope_factors, "long-rope", marks=pytest.mark.slow),
        pytest.param(free_window_blocks_early, "qwen2-window", marks=pytest.mark.slow),
    ],
)
def test_a_planted_fault_is_caught(references, monkeypatch, plant, family):
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        check_random_engines(references, [family], 30)
