"""The attention backends, through their interface."""

import dataclasses
import gc
import weakref

import pytest
import torch

from stepgraph.kernels.attention import flex
from stepgraph.kernels.attention.backends import BACKENDS
from stepgraph.kernels.attention.calls import AttentionCall, MLACall, layer_batch
from stepgraph.kernels.attention.paged_reference import NO_ROPE, RopeParams
from stepgraph.kernels.batch import ROW_FIELDS, ScoreParams
from stepgraph.kernels.op_arguments import pack, unpack
from tests.engines import DEVICE, small_llm
from tests.kernels.steps import STEPS, VERIFY_ROWS, normal, prepared_step, references

SCORING = ScoreParams(0.25)


def run_layer(backend, batch, scoring=SCORING, rope=NO_ROPE):
    """The output of the tokens that are not padding."""
    num_tokens = len(batch.positions)
    call = AttentionCall(
        query=normal(num_tokens, 4, 16, seed=1),
        key=normal(num_tokens, 2, 16, seed=2),
        value=normal(num_tokens, 2, 16, seed=3),
        rope=rope,
        layer=layer_batch(batch, 0, 0)._replace(platform="torch", backend=backend),
        scoring=scoring,
    )
    return torch.ops.stepgraph.attention(*pack(call))[batch.owners >= 0]


@pytest.mark.parametrize(
    ("call_type", "op"), [(AttentionCall, "attention"), (MLACall, "latent_attention")]
)
def test_a_call_packs_in_the_order_of_its_schema(call_type, op):
    names = tuple(x.name for x in getattr(torch.ops.stepgraph, op).default._schema.arguments)
    call = unpack(call_type, names)
    assert pack(call) == names
    for field, value in call._asdict().items():
        group = tuple(f"{field}_{name}" for name in getattr(value, "_fields", ()))
        assert value == (group or field)


@pytest.mark.parametrize("scoring", [SCORING, ScoreParams(0.25, window=20, cap=2.0)])
@pytest.mark.parametrize(("rows", "query_len"), [(STEPS["mixed"], 1), (VERIFY_ROWS, 3)])
def test_the_back_ends_agree(rows, query_len, scoring, monkeypatch):
    monkeypatch.setattr(flex, "_GATHERED_TOKENS", 210)
    rope = RopeParams(normal(800, 16), normal(16), normal(16, seed=4), 1e-6)
    outputs = {}
    for name in BACKENDS:
        batch = prepared_step(references(), rows, query_len=query_len).batch
        outputs[name] = run_layer(name, batch, scoring, rope)
    torch.testing.assert_close(outputs["flex"], outputs["paged"], rtol=0, atol=1e-4)


def test_flex_plans_once_for_each_step_and_window(monkeypatch):
    planned_windows = []
    plan_group = flex._plan_group

    def recording(rows, num_queries, num_keys, window):
        planned_windows.append(window)
        return plan_group(rows, num_queries, num_keys, window)

    monkeypatch.setattr(flex, "_plan_group", recording)
    rows = torch.zeros((4, ROW_FIELDS), dtype=torch.int32, device=DEVICE)
    work_lists = BACKENDS["flex"].make_work_lists(rows, max_tokens=64, num_kv_heads=2)
    # As in a graph replay, the rows change in place and nothing tells the backend.
    for step_rows in ([(9, 5, 0), (30, 1, 0)], [(14, 1, 0), (31, 4, 0)]):
        batch = prepared_step(references(), step_rows).batch
        batch = dataclasses.replace(batch, rows=rows.copy_(batch.rows))
        for window in (0, 8, 0, 8):
            scoring = ScoreParams(0.25, window)
            expected = run_layer("paged", batch, scoring)
            torch.testing.assert_close(
                run_layer("flex", batch, scoring), expected, rtol=0, atol=1e-4
            )
    assert planned_windows == [0, 8, 0, 8]

    planner = weakref.ref(work_lists.planner)
    del work_lists
    gc.collect()
    assert planner() is None


@pytest.mark.parametrize("name", BACKENDS)
def test_work_lists_keep_their_addresses_and_clear(name):
    rows = torch.zeros((8, ROW_FIELDS), dtype=torch.int32, device=DEVICE)
    work_lists = BACKENDS[name].make_work_lists(rows, max_tokens=200, num_kv_heads=2)
    largest = [work_lists.decode_work(8), work_lists.prefill_work(200, 8, decode=False)]
    smallest = [work_lists.decode_work(1), work_lists.prefill_work(1, 1, decode=True)]
    assert [len(x) for x in largest] == [1 + 132 + 8, 1 + 1 + 8]
    assert [len(x) for x in smallest] == [1 + 132 + 1, 1]
    assert [x.data_ptr() for x in smallest] == [x.data_ptr() for x in largest]
    for work in largest:
        work[0, 0] = 5
    work_lists.clear()
    assert [int(work[0, 0]) for work in largest] == [0, 0]


def test_a_back_end_without_mla_is_refused(checkpoint):
    with pytest.raises(ValueError, match='"flex" cannot read a cache of latents'):
        small_llm(checkpoint("deepseek-v2-lite"), attention_backend="flex")
