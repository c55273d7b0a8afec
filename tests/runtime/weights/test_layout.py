"""A model that is given another's layout has the same tensors, without the checkpoint."""

import pickle

import pytest

from stepgraph.models.registry import build_model
from stepgraph.runtime.weights.layout import WeightLayout
from stepgraph.runtime.weights.updates import checkpoint_tensors
from tests.engines import engine_of
from tests.marks import slow
from tests.models.quantization.engines import quantized_llm


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ct-fp8-kv", {"kv_cache_dtype": "fp8"}),
        *(slow(x, {}) for x in ("gptq-act-order", "awq-moe", "ct-mixed", "fp8-deepseek")),
    ],
)
def test_quantized_layers_and_kv_scales(name, options):
    def describe(model):
        tensors = [(x.shape, x.stride(), x.dtype, x.device) for x in checkpoint_tensors(model)]
        return tensors, [getattr(module, "input_scheme", None) for module in model.modules()]

    with quantized_llm(name, **options) as llm:
        engine = engine_of(llm)
        model = build_model(engine.plan.model_class, engine.plan.model_config)
        pickle.loads(pickle.dumps(WeightLayout.of(engine.model))).allocate(model, engine.plan)
        assert describe(model) == describe(engine.model)
