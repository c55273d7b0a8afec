"""What is decided and refused without starting a rank."""

import pytest
import torch

from stepgraph.config import EngineConfig
from stepgraph.metrics import Counter, Gauge, with_totals_of
from stepgraph.runtime.elastic.devices import RankDevices
from stepgraph.runtime.elastic.sizes import config_of_new_ranks, require_slots

ELASTIC = {
    "data_parallel_size": 2,
    "enable_expert_parallel": True,
    "enable_eplb": True,
    "enable_elastic_ep": True,
}


def config_of(**arguments):
    return EngineConfig.from_arguments({"model": "a"} | ELASTIC | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"enable_eplb": False}, "needs enable_eplb=True"),
        ({"pipeline_parallel_size": 2}, "cannot go with a pipeline"),
        ({"distributed_executor_backend": "external_launcher"}, "only torchrun can"),
        ({"devices": [0]}, "a GPU for each of the 2 ranks"),
        ({"devices": [0, 1, 2], "enable_elastic_ep": False}, "a GPU for each of the 2 ranks"),
        ({"devices": [0] * 5, "tensor_parallel_size": 2}, "2 GPUs for each replica"),
        (
            {
                "devices": [0, 1, 1],
                "eplb_config": {"communicator": "torch_nccl", "use_async": False},
            },
            "a GPU of its own",
        ),
        (
            {
                "data_parallel_size": 1,
                "tensor_parallel_size": 2,
                "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
            },
            "experts that replicas share",
        ),
    ],
)
def test_settings_that_cannot_scale_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        config_of(**arguments)


def test_an_engine_without_the_flag_refuses_to_scale(llm):
    with pytest.raises(ValueError, match="needs enable_elastic_ep=True"):
        llm.scale_elastic_ep(2)


def test_too_few_slots_are_refused_with_the_setting_that_gives_enough():
    config = config_of(data_parallel_size=4)
    with pytest.raises(ValueError, match=r'room for 48 of .* 64 .*"num_redundant_experts": 24'):
        require_slots(config, 3, num_experts=64, num_slots=16)
    require_slots(config, 3, num_experts=64, num_slots=(64 + 24) // 4)


def test_new_ranks_get_as_many_slots_and_another_seed_each_time():
    first, second = (config_of_new_ranks(config_of(), 3, 64, 32, x) for x in (1, 2))
    assert (64 + first.num_redundant_experts) / first.world_size == 32
    assert len({config_of().seed, first.seed, second.seed}) == 3


def test_a_new_rank_takes_the_next_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    devices = RankDevices(config_of())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # the program has changed it since
    assert devices.environment(2)["CUDA_VISIBLE_DEVICES"] == "6,4,5,7"
    assert devices.share_of_free_memory(2, 90, first_new_rank=2) is None
    devices.require_room(4)
    with pytest.raises(ValueError, match="needs 5 ranks, and there are 4 GPUs"):
        devices.require_room(5)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    devices = RankDevices(config_of(devices=[3, 1, 3, 3]))
    assert devices.environment(2)["CUDA_VISIBLE_DEVICES"] == "7,4,5,6"
    assert devices.share_of_free_memory(0, 90, first_new_rank=0) == 30
    assert devices.share_of_free_memory(2, 60, first_new_rank=2) == 30
    with pytest.raises(ValueError, match="devices names a GPU for only 4"):
        devices.require_room(5)
    with pytest.raises(ValueError, match="need 5 GPUs"):
        RankDevices(config_of(devices=[0, 1, 4]))


def test_only_totals_outlast_a_replica():
    own, stopped = ([Counter("a", {}, x), Gauge("b", {}, x)] for x in (1, 2))
    assert [metric.value for metric in with_totals_of(own, stopped)] == [3, 1]
