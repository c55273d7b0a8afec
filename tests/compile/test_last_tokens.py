"""A long step's last layer computes only each row's last token, and no result changes."""

import pytest
import torch

import stepgraph
from stepgraph.compile.program import Program
from stepgraph.graphs import keys
from stepgraph.kernels.attention.work_lists import last_prefill_items
from stepgraph.models import registry
from stepgraph.models.families.qwen import Qwen3
from tests.checkpoints import BRIDGED, RECURRENT, VARIANTS, logprob_errors
from tests.engines import (
    fill_kv_cache_with_nan,
    graphs_of,
    greedy,
    prompts_of,
    run,
    run_ahead,
    small_llm,
)
from tests.kernels.steps import prepared_step, references
from tests.marks import slow

FAMILIES = [x if x in ("deepseek-v3", "gpt-neox") else slow(x) for x in VARIANTS | BRIDGED]
NEED_EVERY_TOKEN = {"deepseek-v3.2", "deepseek-v4"} | {
    name for name in RECURRENT if not (name.startswith("qwen") and torch.cuda.is_available())
}
"""These end in sparse attention, a recurrent layer, or a strided gate that only a GPU fuses."""


class Own(Qwen3):
    pass


@pytest.fixture
def last_piece_tokens(monkeypatch):
    """For each forward that ran its last piece apart: on how many tokens."""
    counts, run_calls = [], Program._run

    def record(self, values, calls, num_tokens):
        if calls == slice(-1, None):
            counts.append(num_tokens)
        run_calls(self, values, calls, num_tokens)

    monkeypatch.setattr(Program, "_run", record)
    return counts


@pytest.fixture
def short_steps_too(monkeypatch):
    monkeypatch.setattr(keys, "_LAST_TOKENS_ROWS", 4)
    monkeypatch.setattr(keys, "_MIN_LONG_STEP_TOKENS", 16)


def assert_right(llm, folder, lengths=(5, 150, 1, 70, 33, 2), tolerance=1e-3):
    """Chunks, decode rows beside them, and more rows than such a graph has."""
    run_ahead(llm)
    fill_kv_cache_with_nan(llm)
    for output in run(llm, prompts_of(*lengths), greedy(4, logprobs=2)):
        assert logprob_errors(folder, output).max() < tolerance


@pytest.mark.usefixtures("without_inductor", "short_steps_too")
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_equals_transformers(checkpoint, last_piece_tokens, name):
    with small_llm(checkpoint(name), compilation_config=3) as llm:
        assert_right(llm, checkpoint(name))
    assert bool(last_piece_tokens) == (name not in NEED_EVERY_TOKEN)
    assert max(last_piece_tokens, default=0) <= 4


@pytest.mark.usefixtures("short_steps_too")
def test_prompt_logprobs_still_get_every_token(tiny, last_piece_tokens):
    params = [greedy(4, logprobs=2, prompt_logprobs=x) for x in (None, 2, None)]
    with small_llm(tiny, compilation_config=3) as llm:
        outputs = run(llm, prompts_of(100, 90, 200), params)
    assert last_piece_tokens
    assert len(outputs[1].prompt_logprobs) == 90
    assert max(logprob_errors(tiny, output).max() for output in outputs) < 1e-3


@pytest.mark.slow
@pytest.mark.usefixtures("without_inductor", "short_steps_too")
@pytest.mark.parametrize("name", ["qwen3", "deepseek-v3"])
def test_tritons_kernels_skip_the_other_queries(checkpoint, last_piece_tokens, name):
    options = {"platform": "triton", "max_num_batched_tokens": 320}
    with small_llm(checkpoint(name), compilation_config=3, **options) as llm:
        assert_right(llm, checkpoint(name), lengths=(140, 250))
    assert last_piece_tokens


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "deepseek-v3"])
def test_steps_of_the_usual_size_with_and_without_a_graph(checkpoint, name):
    options = {"max_num_batched_tokens": 4096, "max_num_seqs": 512}
    with small_llm(checkpoint(name), compilation_config=3, **options) as llm:
        for lengths in ([250] * 8, [200] * 14, [250] * 18):
            assert_right(llm, checkpoint(name), lengths)
            llm.reset_prefix_cache()
        assert {key.num_tokens for key in graphs_of(llm) if key.last_tokens_only} == {2048, 4096}


@pytest.mark.usefixtures("without_inductor", "short_steps_too")
def test_lora_and_a_users_model_keep_every_token(tiny, last_piece_tokens, monkeypatch):
    monkeypatch.setattr(registry, "_architectures", dict(registry._architectures))
    stepgraph.register_model("Own", Own)
    for options in ({"enable_lora": True}, {"hf_overrides": {"architectures": ["Own"]}}):
        with small_llm(tiny, compilation_config=3, **options) as llm:
            assert_right(llm, tiny)
    assert not last_piece_tokens


def test_the_shorter_work_list_has_one_item_for_each_prefill_row():
    step = prepared_step(references(), [(40, 1, 0), (0, 300, 0), (500, 128, 0), (7, 2, 0)])
    work = step.batch.prefill_work
    work[1 + work[0, 0] :] = work[1]  # as a larger step leaves them
    shorter = last_prefill_items(work, step.last)
    assert shorter.shape == work.shape
    assert shorter.dtype == torch.int32
    kept = shorter[1 : 1 + shorter[0, 0], 2:].tolist()
    assert kept == [[128, 500], [44, 256], [2, 7]]
