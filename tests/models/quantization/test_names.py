"""The `quantization` argument takes every scheme's name, and vLLM's names for it."""

import pytest

from stepgraph.config import EngineConfig
from stepgraph.models import ModelConfig
from stepgraph.models.quantization.schemes import QUANT_METHODS, find_scheme


def accepted(name):
    return EngineConfig.from_arguments({"model": "unread", "quantization": name}).quantization


def test_every_quant_method_can_be_asked_for():
    assert list(map(accepted, QUANT_METHODS)) == list(QUANT_METHODS)


@pytest.mark.parametrize(
    ("asked", "stated"), [("gpt_oss_mxfp4", "mxfp4"), ("deepseek_v4_fp8", "fp8")]
)
def test_vllms_name_for_a_familys_scheme(asked, stated):
    config = ModelConfig({"quantization_config": {"quant_method": stated}})
    assert find_scheme(config, accepted(asked)).name == stated
