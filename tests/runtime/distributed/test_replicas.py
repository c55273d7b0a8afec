"""What replicas must agree on, though each sees only its own requests and experts."""

import pytest
import torch
from safetensors.torch import load_file

from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.weights.sleep import SleepMode
from stepgraph.runtime.weights.updates import WeightUpdater
from tests.checkpoints import logprob_errors, save_checkpoint
from tests.engines import greedy, prompts_of, run
from tests.runtime.distributed.ranks import EXPERTS
from tests.runtime.distributed.test_workers import REPLICAS, split_llm

pytestmark = pytest.mark.slow

MODEL = "qwen2-moe"
LAST_EXPERT = "model.layers.1.mlp.experts.5.down_proj.weight"


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return save_checkpoint(MODEL, tmp_path_factory.mktemp("retrained"), seed=1)


@pytest.fixture(scope="module", params=[REPLICAS, EXPERTS], ids=["whole", "sharing experts"])
def started(request, checkpoint):
    with split_llm(checkpoint(MODEL), request.param, enable_sleep_mode=True) as llm:
        llm.executor.processes.timeout_seconds = 60
        yield llm


@pytest.fixture
def replicas(started, checkpoint):
    started.reload_weights(checkpoint(MODEL))
    return started


def assert_both_run_as(llm, folder):
    outputs = run(llm, prompts_of(9, 9), greedy(4, logprobs=1))
    assert max(logprob_errors(folder, output).max() for output in outputs) < 2e-3


def fail_once(worker, method, owner=WeightUpdater):
    original = getattr(owner, method)

    def failing(*arguments):
        setattr(owner, method, original)
        raise OSError("the disk is gone")

    if worker.rank == 1:
        setattr(owner, method, failing)


def test_an_update_that_one_replica_refuses_changes_none(replicas, checkpoint, retrained):
    weights = load_file(retrained / "model.safetensors")
    with pytest.raises(ValueError, match=r"experts\.5\.down_proj"):
        replicas.load_weights(weights | {LAST_EXPERT: torch.zeros(3, 3)})
    assert_both_run_as(replicas, checkpoint(MODEL))

    replicas.collective_rpc(fail_once, args=["plan_reload"])
    with pytest.raises((OSError, RuntimeError), match="the disk is gone"):
        replicas.reload_weights(retrained)
    assert_both_run_as(replicas, checkpoint(MODEL))
    replicas.reload_weights(retrained)
    assert_both_run_as(replicas, retrained)


def test_a_write_that_fails_on_one_replica_can_be_repeated(replicas, retrained):
    replicas.collective_rpc(fail_once, args=["_write_own"])
    with pytest.raises((OSError, RuntimeError), match="the disk is gone"):
        replicas.reload_weights(retrained)
    replicas.reload_weights(retrained)
    assert_both_run_as(replicas, retrained)


def test_a_request_to_one_replica_makes_all_reload_what_was_pushed(replicas, checkpoint, retrained):
    replicas.sleep(2), replicas.wake_up()
    replicas.load_weights(load_file(retrained / "model.safetensors"))
    run(replicas, prompts_of(3), greedy(1))
    replicas.reload_weights()
    assert_both_run_as(replicas, checkpoint(MODEL))


def test_no_replica_steps_while_another_lacks_an_expert(replicas, checkpoint):
    weights = load_file(checkpoint(MODEL) / "model.safetensors")
    last = {LAST_EXPERT: weights.pop(LAST_EXPERT)}
    results = replicas.generate_unordered(zip(prompts_of(9, 9), map(greedy, (1, 50)), strict=True))
    next(results)
    replicas.sleep(2), replicas.wake_up()
    replicas.load_weights(weights)
    with pytest.raises(RuntimeError, match=r"lacks the weight \S*experts\.5\.down_proj"):
        next(results)
    replicas.load_weights(last)
    assert_both_run_as(replicas, checkpoint(MODEL))


def test_no_replica_steps_while_another_has_failed_to_wake_up(replicas, checkpoint):
    jobs = zip(prompts_of(9, 9, 9), map(greedy, (1, 200, 200)), strict=True)
    results = replicas.generate_unordered(jobs)
    next(results)
    replicas.sleep()
    replicas.collective_rpc(fail_once, args=["wake_up", SleepMode])
    with pytest.raises(OSError, match="the disk is gone"):
        replicas.wake_up()
    with pytest.raises(RuntimeError, match="the engine is asleep"):
        list(results)
    replicas.wake_up()
    assert_both_run_as(replicas, checkpoint(MODEL))


def test_requests_count_as_load_from_when_they_are_prepared(replicas):
    executor = replicas.executor
    raw = RawRequest(*prompts_of(5), greedy())

    def prepare():
        (request,) = executor.prepare([raw])
        return request

    burst = [prepare() for _ in range(4)]
    first, second = (request.replica for request in burst[:2])
    assert [request.replica for request in burst] == [first, second] * 2 and first is not second

    executor.end_call([burst[1]])
    assert prepare().replica is second
    del burst  # as a stream that is never read is dropped
    assert (first.num_unfinished, second.num_unfinished) == (0, 0)
