"""Users' own models and platforms."""

import runpy

import pytest
import torch
from torch import Tensor

import stepgraph
from stepgraph.models import registry
from stepgraph.models.families.qwen import Qwen3
from tests.checkpoints import logprob_errors
from tests.engines import (
    DEVICE,
    ROOT,
    graphs_of,
    greedy,
    prompts_of,
    run,
    sampled,
    small_llm,
    tokens_of,
)

EAGER_CALLS = []


@stepgraph.eager
def through_numpy(x: Tensor, factor: float = 1.0) -> Tensor:
    EAGER_CALLS.append(len(x))
    return torch.from_numpy(x.cpu().numpy() * factor).to(x.device)


class Detour(Qwen3):
    def forward(self, tokens, batch):
        x = through_numpy(self.embed_tokens(tokens), factor=2.0) / 2
        for layer in self.layers:
            x = layer(x, self.rotary, batch)
        return through_numpy(self.norm(x))


class BranchesAtOne(Qwen3):
    def forward(self, tokens, batch):
        x = super().forward(tokens, batch)
        return x if x.shape[0] > 1 else -x


class BranchesLater(Qwen3):
    def forward(self, tokens, batch):
        x = super().forward(tokens, batch)
        return x if x.shape[0] > 40 else -x


class ReadsValues(Qwen3):
    def forward(self, tokens, batch):
        x = super().forward(tokens, batch)
        return x if x.sum() > 0 else -x


class SkipsAttention(Qwen3):
    def forward(self, tokens, batch):
        return self.norm(self.embed_tokens(tokens))


class CountsRows(SkipsAttention):
    def forward(self, tokens, batch):
        return super().forward(tokens, batch) * len(batch.rows)


def llm_of(model_class, folder, config):
    stepgraph.register_model(model_class.__name__, model_class)
    overrides = {"architectures": [model_class.__name__]}
    return small_llm(folder, hf_overrides=overrides, compilation_config=config)


@pytest.mark.slow
def test_the_example_matches_transformers(capsys, monkeypatch):
    monkeypatch.setattr(registry, "_architectures", dict(registry._architectures))
    runpy.run_path(str(ROOT / "examples/custom_model.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "4, of which 3 distinct" in printed
    assert printed.endswith("The same tokens as transformers: True\n")


@pytest.mark.parametrize("mode", [0, 3, *([1, 2] if DEVICE == "cuda" else [])])
def test_an_eager_function_runs_on_every_step(tiny, mode):
    with llm_of(Detour, tiny, mode) as llm:
        run(llm, prompts_of(3, 9, seed=1), greedy(5, logprobs=1))
        EAGER_CALLS.clear()
        outputs = run(llm, prompts_of(3, 9), greedy(5, logprobs=1))
        captured_graphs = graphs_of(llm)
        segments = {x.num_segments for key, x in captured_graphs.items() if key.num_tokens}
    assert len(EAGER_CALLS) == 2 * 5
    assert segments == ({3} if DEVICE == "cuda" else set())
    assert max(logprob_errors(tiny, output).max() for output in outputs) < 1e-3


@pytest.mark.parametrize("model_class", [BranchesAtOne, BranchesLater, ReadsValues])
def test_what_would_compile_wrongly_is_refused_with_its_line(one_layer, model_class):
    line = model_class.forward.__code__.co_firstlineno + 2
    with pytest.raises(ValueError, match=rf"test_custom_models.py:{line}\b"):
        llm_of(model_class, one_layer, 3)


@pytest.mark.usefixtures("without_inductor")
def test_a_model_that_calls_no_attention(one_layer):
    tokens = []
    for mode in (0, 3):
        with llm_of(SkipsAttention, one_layer, mode) as llm:
            tokens.append(tokens_of(run(llm, prompts_of(3, 9), sampled(4, seed=1))))
    assert tokens[0] == tokens[1]
    with pytest.raises(ValueError, match="of a tensor that it does not use"):
        llm_of(CountsRows, one_layer, 3)


@pytest.mark.usefixtures("without_inductor")
def test_transformers_code_compiles_under_a_default_device(one_layer):
    with (
        torch.device("cpu"),
        small_llm(one_layer, model_impl="transformers", compilation_config=3) as llm,
    ):
        (output,) = run(llm, prompts_of(9), greedy(2, logprobs=1))
    assert logprob_errors(one_layer, output).max() < 1e-3


PLUGIN = """
import torch
from stepgraph import Platform

rows_written = []

def write_cache(key, value, cache, batch):
    for token, (slot, position) in enumerate(zip(batch.owners, batch.positions.tolist())):
        if slot >= 0:
            column, offset = divmod(position, cache.shape[3])
            block = batch.block_table[slot, column]
            cache[block, :, :, offset] = torch.stack([key[token], value[token]])
            rows_written.append(slot)

PLATFORM = Platform(device="cpu", write_cache=write_cache)
"""


def test_another_package_registers_a_platform(tiny, llm, tmp_path, monkeypatch):
    (tmp_path / "abacus.py").write_text(PLUGIN)
    about = tmp_path / "abacus-1.dist-info"
    about.mkdir()
    (about / "METADATA").write_text("Name: abacus\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[stepgraph.platforms]\nabacus = abacus:PLATFORM\n")
    monkeypatch.syspath_prepend(tmp_path)
    workload = prompts_of(5, 9), sampled(4, seed=1, top_k=9, repetition_penalty=1.2)
    with small_llm(tiny, platform="abacus") as other:
        assert tokens_of(run(other, *workload)) == tokens_of(run(llm, *workload))
    assert len(__import__("abacus").rows_written) == 3 * (14 + 2 * 3)
    with pytest.raises(ValueError, match="choose from abacus"):
        small_llm(tiny, platform="slide rule")
