"""Sinks and shared KV caches in an engine, against transformers' Qwen3 with both patched in."""

import pytest
import torch
from torch import nn
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.qwen3 import modeling_qwen3

from stepgraph.compile.program import Program
from stepgraph.graphs import keys
from stepgraph.models import registry
from stepgraph.models.families.llama import SelfAttention
from stepgraph.models.families.qwen import Qwen3
from stepgraph.models.layers.attention import SharedKVAttention, split_heads
from stepgraph.runtime.planning import compilation
from tests.checkpoints import VARIANTS, logprob_errors, save_checkpoint
from tests.engines import (
    DEVICE,
    engine_of,
    fill_kv_cache_with_nan,
    greedy,
    metric,
    prompts_of,
    run,
    small_llm,
)
from tests.runtime.engine.test_batch_invariance import INVARIANT
from tests.runtime.engine.test_shared_prefixes import SAVED, share_short_prefixes

pytestmark = pytest.mark.slow

SINKS = [3.0, -1.0, 5.0, 0.5]
FIELDS = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
    "use_sliding_window": True,
    "sliding_window": 12,
}
SOURCES = {2: 0, 3: 1, 4: 1}
"""The layers that share, each with its source. The other two have sinks."""


class Block(nn.Module):
    def __init__(self, block: SelfAttention, source):
        super().__init__()
        for name, child in block.named_children():
            self.add_module(name, child)
        if source:
            self.attention = SharedKVAttention(source)
        self.register_buffer("sinks", torch.tensor(SINKS, device="cpu"), persistent=False)

    def forward(self, x, rotary, batch):
        query, key, value = (split_heads(y, self.attention.head_size) for y in self.qkv_proj(x))
        query = rotary(self.q_norm(query), batch.positions)
        if isinstance(self.attention, SharedKVAttention):
            return self.o_proj(self.attention(query, batch))
        key = rotary(self.k_norm(key), batch.positions)
        return self.o_proj(self.attention(query, key, value, batch, self.sinks))


class SharingQwen3(Qwen3):
    def __init__(self, config):
        super().__init__(config)
        for index, layer in enumerate(self.layers):
            source = self.layers[SOURCES[index]].self_attn.attention if index in SOURCES else None
            layer.self_attn = Block(layer.self_attn, source)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    family, fields = VARIANTS["qwen3"]
    return save_checkpoint((family, fields | FIELDS), tmp_path_factory.mktemp("sharing"))


@pytest.fixture(autouse=True)
def patched_models(monkeypatch):
    stored = {}
    plain = modeling_qwen3.eager_attention_forward

    def attend(module, query, key, value, *rest, **options):
        if module.layer_idx in SOURCES:
            return plain(module, query, *stored[SOURCES[module.layer_idx]], *rest, **options)
        stored[module.layer_idx] = key, value
        module.sinks = torch.tensor(SINKS)
        with_sinks = modeling_gpt_oss.eager_attention_forward
        return with_sinks(module, query, key, value, *rest, **options)

    monkeypatch.setattr(modeling_qwen3, "eager_attention_forward", attend)
    monkeypatch.setitem(registry._architectures, "Qwen3ForCausalLM", SharingQwen3)
    share_short_prefixes(monkeypatch)


def largest_error(llm, folder):
    """Prompts longer than a step and the window, some of which begin alike."""
    fill_kv_cache_with_nan(llm)
    prefix, *tails = (x["prompt_token_ids"] for x in prompts_of(70, 3, 9, 20))
    prompts = [{"prompt_token_ids": prefix + tail * 2} for tail in tails] + prompts_of(5, seed=1)
    outputs = run(llm, prompts, greedy(20, logprobs=3))
    return max(logprob_errors(folder, output).max() for output in outputs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention_backend": "flex"},
        INVARIANT,
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "back_off": False}},
    ],
    ids=str,
)
def test_it_matches_transformers(folder, options):
    with small_llm(folder, **options) as llm:
        assert largest_error(llm, folder) < 2e-3
        if not options:
            assert metric(llm, SAVED) > 0
            cache = engine_of(llm).cache
            assert (len(cache.config.managers), len(cache.tensors)) == (2, 1)


def test_compiled_with_rope_fused_and_the_last_layer_on_last_tokens(folder, monkeypatch):
    monkeypatch.setattr(keys, "_MIN_LONG_STEP_TOKENS", 32)
    monkeypatch.setattr(compilation, "is_built_in", lambda _: True)
    forward, plans = Program.forward_last_tokens, []

    def recording(program, *arguments):
        plans.append(program._plan)
        return forward(program, *arguments)

    monkeypatch.setattr(Program, "forward_last_tokens", recording)
    settings = {"mode": 3, "pass_config": {"fuse_rotation": True}}
    settings |= {"backend": "eager"} if DEVICE == "cpu" else {}
    with small_llm(folder, compilation_config=settings) as llm:
        assert largest_error(llm, folder) < 2e-3
    plan = plans[0]
    assert plan.token_inputs is not None
    attentions = [call for call in plan.calls if call.target == "stepgraph::attention"]
    # The fourth and fifth arguments are RoPE's table and the weight of the query's norm.
    assert [{*call.arguments[3:5]} <= plan.sources.keys() for call in attentions] == [True] * 5
