"""Preemption, prefix hits, forks and rejected drafts together, checked against transformers."""

import collections
import random

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from stepgraph import SamplingParams
from stepgraph.runtime.assembly import memory_profile
from stepgraph.runtime.cache.recurrent import RecurrentStateManager
from tests.checkpoints import RECURRENT, VOCAB_SIZE, logprob_errors
from tests.engines import engine_of, fill_kv_cache_with_nan, metric, run, run_ahead, small_llm

MAX_MODEL_LEN = 320
FEW_TOKENS = [5, 6, 7]
"""Outputs of only these repeat themselves, so that some drafts are accepted."""
COUNTED = [
    "num_preemptions",
    "prefix_cache_hits",
    "spec_decode_num_accepted_tokens",
    "spec_decode_num_draft_tokens",
]


def random_arguments(chance):
    block_size = chance.choice([4, 16, 16, 128])
    one_context = -(-MAX_MODEL_LEN // block_size)
    drafts = {
        "method": "ngram",
        "prompt_lookup_min": 1,
        "num_speculative_tokens": chance.choice([1, 2, 5]),
        "back_off": False,
    }
    return {
        "hf_overrides": {"max_position_embeddings": MAX_MODEL_LEN},
        "max_model_len": MAX_MODEL_LEN,
        "block_size": block_size,
        "max_num_batched_tokens": chance.choice([33, 65, 512]),
        "max_num_seqs": chance.choice([3, 7]),
        "num_gpu_blocks_override": int(one_context * chance.choice([1, 1.3, 8])),
        "speculative_config": chance.choice([None, drafts, drafts]),
    }


def random_request(chance, stems):
    """Many end just before 256 tokens, where their outputs take a snapshot."""
    stem = chance.choice(stems)
    length = chance.choice([chance.randint(1, 20), chance.randint(60, 150), 250, len(stem) + 3])
    length = min(length, MAX_MODEL_LEN - 10)
    shared = stem[: chance.choice([length, length, chance.randint(0, length)])]
    prompt = shared + chance.choices(FEW_TOKENS, k=length - len(shared))
    params = SamplingParams(
        n=chance.choice([1, 1, 3]),
        max_tokens=chance.choice([1, 14, 24]),
        seed=chance.randint(0, 99),
        allowed_token_ids=FEW_TOKENS[: chance.choice([2, 3])],
        stop_token_ids=chance.choice([None, None, FEW_TOKENS[2:]]),
        logprobs=1,
        prompt_logprobs=chance.choice([None] * 5 + [0]),
    )
    return {"prompt_token_ids": prompt}, params


def check_engine(chance, folder, seen):
    with pytest.MonkeyPatch.context() as patch:
        num_entries = chance.choice([2, 5, 30, 30])
        patch.setattr(memory_profile, "count_state_entries", lambda *_: num_entries)
        llm = small_llm(folder, **random_arguments(chance))
    with llm:
        run_ahead(llm, chance.choice([1, 3]))
        fill_kv_cache_with_nan(llm)
        stems = [chance.choices(range(2, VOCAB_SIZE), k=248)]
        for count in (3, 3):
            requests = [random_request(chance, stems) for _ in range(count)]
            outputs = run(llm, *zip(*requests, strict=True))
            for output in outputs:
                assert logprob_errors(folder, output).max() < 2e-3
                seen["hits on an output"] += output.num_cached_tokens >= 256
            # The next call's requests go on from the longest of these.
            turns = [x.prompt_token_ids + x.outputs[-1].token_ids for x in outputs]
            stems = [max(turns, key=len)]
        pool = engine_of(llm).core.scheduler.states.pool
        assert pool.num_free == pool.num_blocks
        seen.update({name: metric(llm, name) for name in COUNTED})


def check_random_engines(checkpoint, families, count, random_seed):
    seen = collections.Counter()

    @seed(random_seed)
    @settings(
        max_examples=count,
        phases=[Phase.generate],  # a smaller seed is no smaller case
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, 2**32))
    def check(case):
        chance = random.Random(case)
        check_engine(chance, checkpoint(chance.choice(families)), seen)

    check()
    return seen


@pytest.mark.parametrize(
    ("families", "count", "random_seed"),
    [
        pytest.param(["qwen3.5", "nemotron-h"], 12, 0, id="quick"),
        *(pytest.param([*RECURRENT], 24, n, id=f"all-{n}", marks=pytest.mark.slow) for n in (1, 2)),
    ],
)
def test_random_engines_answer_as_transformers_would(checkpoint, families, count, random_seed):
    seen = check_random_engines(checkpoint, families, count, random_seed)
    assert [name for name in [*COUNTED, "hits on an output"] if not seen[name]] == []
    assert seen["spec_decode_num_accepted_tokens"] < seen["spec_decode_num_draft_tokens"]


@pytest.mark.slow
def test_a_snapshot_under_the_wrong_hash_is_caught(checkpoint, monkeypatch):
    hash_at = RecurrentStateManager._hash_at

    def earlier_hash(self, sequence, position):
        return hash_at(self, sequence, max(position - self._alignment, self._alignment))

    monkeypatch.setattr(RecurrentStateManager, "_hash_at", earlier_hash)
    with pytest.raises(AssertionError):
        check_random_engines(checkpoint, ["qwen3.5"], 12, 0)
