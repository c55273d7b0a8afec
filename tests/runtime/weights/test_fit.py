"""A model that does not fit is refused before it is read, and one that fits never is."""

import json
import re
import shutil

import pytest

from stepgraph.models.loading.sizes import least_weight_bytes, read_stored_bits
from stepgraph.runtime.runner.memory_budget import MemoryBudget
from stepgraph.runtime.weights.rank_sizes import RankSizes
from tests.checkpoints import QUANTIZED_CHECKPOINTS, save_checkpoint
from tests.engines import DEVICE, small_llm
from tests.models.loading import mock_hub
from tests.models.quantization.engines import NAMES
from tests.runtime.weights.shards import Rank

pytestmark = pytest.mark.slow

GIB = 2**30
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 256,
}
LLAMA_405B = LLAMA_70B | {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}


@pytest.fixture
def refusal(monkeypatch):
    """The error of an engine on a device whose budget is so many bytes."""

    def start(model, budget, **arguments):
        def open_budget(device, *_):
            return MemoryBudget(device, int(budget / 0.9), int(budget))

        monkeypatch.setattr(MemoryBudget, "open", open_budget)
        with pytest.raises(ValueError) as error:
            small_llm(model, **{"dtype": "bfloat16", "skip_tokenizer_init": True} | arguments)
        message = str(error.value)
        assert ("such GPUs" if DEVICE == "cpu" else "GPUs of that size") not in message
        return message.replace("GPUs of that size", "such GPUs")  # as on a GPU

    return start


def only_config(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


@pytest.mark.parametrize(
    ("fields", "arguments", "budget", "expected"),
    [
        # 70,553,706,496 parameters, as published.
        (LLAMA_70B, {}, 71, r"131\.42 GiB.*needs 2 such GPUs with tensor_parallel_size=2;"),
        (
            LLAMA_70B,
            {},
            60,
            "needs 4 such GPUs with tensor_parallel_size=4, or 3 such GPUs with "
            "pipeline_parallel_size=3;",
        ),
        (LLAMA_70B, {"quantization": "fp8"}, 40, r"67\.69 GiB.*needs 2 such GPUs with tensor"),
        (LLAMA_70B | AWQ, {}, 22, r"37\.29 GiB.*needs 2 such GPUs with tensor"),
        (LLAMA_70B, {"batch_invariant": True, "compilation_config": 3}, 71, "with pipeline_par"),
        (LLAMA_70B, {"model_impl": "transformers"}, 71, "No split over such GPUs"),
        (
            LLAMA_405B,
            {},
            71,
            "16 such GPUs with tensor_parallel_size=8 and pipeline_parallel_size=2",
        ),
    ],
    ids=["two", "four or three", "fp8 on load", "awq", "invariant", "bridge", "two hosts"],
)
def test_the_refusal_names_the_gpus(refusal, tmp_path, fields, arguments, budget, expected):
    folder = only_config(tmp_path, fields | {"model_type": "llama"})
    assert re.search(expected, refusal(folder, budget * GIB, **arguments))


def test_ranks_refuse_together(tmp_path):
    """No device holds half of this model."""
    folder = only_config(tmp_path, LLAMA_70B | {"num_hidden_layers": 2, "intermediate_size": 2**31})
    devices = [0, 0] if DEVICE == "cuda" else None
    with pytest.raises(ValueError, match=r"weights take .* on this rank"):
        small_llm(folder, pipeline_parallel_size=2, devices=devices, skip_tokenizer_init=True)


def test_a_packed_model_that_fits_gets_as_far_as_its_files(refusal, tmp_path):
    assert "has no model.safetensors" in refusal(only_config(tmp_path, LLAMA_70B | AWQ), 38 * GIB)


@pytest.mark.parametrize("method", [None, "mtp"])
def test_nothing_is_downloaded(refusal, checkpoint, tmp_path, monkeypatch, method):
    drafting = method and {"method": method, "num_speculative_tokens": 1}
    with mock_hub.serving(checkpoint("deepseek-v3"), tmp_path, monkeypatch) as hub:
        assert "weights take" in refusal("test/model", 1000, speculative_config=drafting)
    paths = [path for path, _ in hub.requests]
    assert paths and not [path for path in paths if "safetensors" in path]


@pytest.mark.parametrize("name", NAMES)
def test_the_size_of_each_format_is_known_before_loading(name):
    rank = Rank(QUANTIZED_CHECKPOINTS / name)
    model, plan = rank.model, rank.plan
    by_config = least_weight_bytes(model, plan.dtype, plan.quantization, {})
    bits = read_stored_bits(model, rank.tensors())
    by_headers = least_weight_bytes(model, plan.dtype, plan.quantization, bits)
    loaded = rank.load()
    assert by_config <= by_headers <= loaded
    assert by_headers > 0.9 * loaded  # an activation order is left out, and these layers are tiny


@pytest.mark.parametrize("num_redundant", [0, 2, 4])
def test_redundant_experts_count_before_loading(num_redundant):
    eplb = {"enable_eplb": True, "eplb_config": {"num_redundant_experts": num_redundant}}
    split = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    rank = Rank(QUANTIZED_CHECKPOINTS / "ct-fp8-moe", shard=1, **split, **eplb)
    whole = Rank(QUANTIZED_CHECKPOINTS / "ct-fp8-moe").model
    predicted = RankSizes(rank.plan, whole).of_rank(rank.config, stage=0)
    assert predicted == pytest.approx(rank.load(), rel=0.02)
    assert len(rank.model.layers[-1].mlp.experts.down_proj.quantized.data) == 2 + num_redundant // 2


def test_layers_that_only_the_files_show_unquantized_count(refusal, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    size = Rank(folder).load()
    only_config(folder, json.loads((folder / "config.json").read_text()) | AWQ)
    assert "weights take" in refusal(folder, size - 1)
    assert "weights take" not in refusal(folder, size)


def test_the_drafter_counts(refusal, tiny):
    drafting = {"method": "draft_model", "model": str(tiny), "num_speculative_tokens": 1}
    error = refusal(tiny, 1.5 * Rank(tiny).load(), speculative_config=drafting)
    assert error.startswith("the model's and the drafter's weights take")


@pytest.mark.parametrize("tied", [False, True])
def test_advice_holds_for_each_rank_that_is_loaded(refusal, tmp_path, tied):
    fields = {"num_hidden_layers": 8, "num_key_value_heads": 1, "tie_word_embeddings": tied}
    folder = save_checkpoint(("llama", fields | {"intermediate_size": 96}), tmp_path)
    whole = Rank(folder).load()
    assert "weights take" not in refusal(folder, whole)
    for share in (0.7, 0.45, 0.25):
        advice = re.search("needs (.*);", refusal(folder, share * whole))[1]
        for split in advice.split(", or "):
            sizes = {name: int(x) for name, x in re.findall(r"(\w+)=(\d+)", split)}
            stages = range(sizes.get("pipeline_parallel_size", 1))
            assert max(Rank(folder, stage=x, **sizes).load() for x in stages) <= share * whole
            assert split.startswith(f"{len(stages) * sizes.get('tensor_parallel_size', 1)} such")
