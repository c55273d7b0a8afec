import pytest

from stepgraph.config import EngineConfig, EPLBConfig
from stepgraph.metrics import Counter, EPLBStats, merge_reports, with_totals_of

BALANCED = {"data_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True}


def config_of(**arguments):
    return EngineConfig.from_arguments({"model": "unread"} | arguments)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"window_size": 0}, "window_size must be"),
        ({"step_interval": 1, "window_size": 2000}, "at most 1024 times"),
        ({"num_redundant_experts": -1}, "num_redundant_experts must be"),
        ({"policy": "other"}, "policy must be"),
        ({"communicator": "nixl"}, "communicator must be"),
        ({"communicator": "torch_nccl"}, "needs use_async=False"),
        ({"log_balancedness_interval": 5}, "needs log_balancedness=True"),
        ({"step_intervall": 5}, "step_interval"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        config_of(**BALANCED, eplb_config=fields)


def test_none_stands_for_a_default():
    assert EPLBConfig(window_size=None, use_async=None) == EPLBConfig()


def test_what_would_have_no_effect_is_refused():
    with pytest.raises(ValueError, match="enable_eplb needs enable_expert_parallel"):
        config_of(enable_eplb=True, data_parallel_size=2)
    with pytest.raises(ValueError, match="eplb_config needs enable_eplb"):
        config_of(eplb_config={"num_redundant_experts": 2})
    assert config_of(eplb_config=EPLBConfig()).num_redundant_experts is None
    assert config_of(**BALANCED).num_redundant_experts == 0


def test_metrics_come_once_for_each_stage_that_has_experts():
    def report(stage):
        tokens = Counter("stepgraph:prompt_tokens", {}, 5)
        return [tokens, *(EPLBStats(stage, moved_experts=stage).report(1.0) if stage else ())]

    merged = merge_reports([report(stage) for stage in (0, 1, 2, 0, 1, 2)], ranks_per_replica=3)
    moved = [(x.labels, x.value) for x in merged if x.name == "stepgraph:eplb_moved_experts"]
    assert moved == [({"stage": "1"}, 1), ({"stage": "2"}, 2)]
    assert merged[0].value == 10


def test_a_replica_may_be_stopped_before_the_first_window():
    """Its report then lacks the gauges."""
    tokens = Counter("stepgraph:prompt_tokens", {}, 5)
    measured = EPLBStats(0, windows=1).report(1.0)
    merged = with_totals_of([tokens, *measured], [tokens, *EPLBStats(0).report(1.0)])
    assert merged[0].value == 10
    assert merged[1:] == measured
