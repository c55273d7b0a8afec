import pytest
import torch

from stepgraph import compilation_counter
from tests.checkpoints import reference_model
from tests.engines import engine_of, greedy, prompts_of, run, sampled, small_llm, tokens_of
from tests.marks import slow
from tests.runtime.speculation.drafters import acceptance, speculating
from tests.runtime.weights.test_updates import assert_runs_as

REQUESTS = prompts_of(40, 5), [greedy(), sampled(seed=1, repetition_penalty=1.3, logprobs=2)]


@pytest.fixture
def engine(tiny):
    with small_llm(tiny, enable_sleep_mode=True) as llm:
        yield llm


def completions(llm):
    return [output.outputs for output in run(llm, *REQUESTS)]


@pytest.mark.parametrize("levels", [[1], [2], [1, 2], [2, 1], [1, 1]], ids=str)
def test_after_sleep_the_first_output_comes_again_from_the_same_graphs(engine, levels):
    expected = completions(engine)
    with compilation_counter.expect(num_cudagraph_captured=0):
        for level in levels:
            engine.sleep(level)
        assert engine.is_sleeping()
        engine.wake_up()
        if 2 in levels:
            engine.reload_weights()
        assert completions(engine) == expected
    assert not engine.is_sleeping()


def test_generating_too_early_is_an_error_at_every_stage(engine, retrained):
    def refused(message):
        for call in (lambda: completions(engine), engine.warmup):
            with pytest.raises(RuntimeError, match=message):
                call()

    first, *others = reference_model(retrained).named_parameters()
    engine.sleep(2)
    refused("asleep")
    with pytest.raises(RuntimeError, match=r"wake_up\(tags=\['weights'\]\)"):
        engine.load_weights(others)
    engine.wake_up(["weights"])
    refused(r"tags=\['kv_cache'\]")
    engine.load_weights(others)
    engine.wake_up(["kv_cache"])
    refused("lacks the weight embed_tokens.weight;")
    engine.load_weights([first])
    assert_runs_as(engine, retrained)


def test_the_reload_in_a_trainers_cycle_keeps_what_was_pushed(engine, tiny, retrained):
    engine.sleep(level=2)
    engine.wake_up(tags=["weights"])
    for pair in reference_model(retrained).named_parameters():
        engine.load_weights([pair])
    engine.wake_up(tags=["weights"])
    engine.collective_rpc("reload_weights")
    engine.wake_up(tags=["kv_cache"])
    assert_runs_as(engine, retrained)
    engine.reload_weights()
    assert_runs_as(engine, tiny)


def test_a_stream_goes_on_after_sleep_and_fails_during_it(engine):
    whole = "".join(engine.stream("The tide", greedy(30)))
    patient, hasty = (engine.stream("The tide", greedy(30)) for _ in range(2))
    start, _ = next(patient), next(hasty)
    engine.sleep()
    with pytest.raises(RuntimeError, match="asleep"):
        list(hasty)
    engine.wake_up()
    assert start + "".join(patient) == whole


@pytest.mark.parametrize("name", ["eagle", slow("peagle"), slow("pard-other-vocabulary")])
def test_a_drafter_survives_a_level_2_sleep(setup, name):
    requests = prompts_of(30, 9), sampled(30, seed=1, temperature=30)
    with speculating(*setup(name), enable_sleep_mode=True) as llm:
        expected, (_, kept) = tokens_of(run(llm, *requests)), acceptance(llm)
        llm.sleep(2), llm.wake_up(), llm.reload_weights()
        assert tokens_of(run(llm, *requests)) == expected
        assert acceptance(llm)[1][0] >= 2 * kept[0] - 2 > 0


def test_bad_calls_are_refused(engine, llm):
    for call, message in [
        (llm.sleep, "enable_sleep_mode=True"),
        (lambda: engine.sleep(3), "level must be"),
        (lambda: engine.wake_up(["cache"]), "a tag must be one of"),
        (lambda: engine.wake_up("weights"), "tags must be a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
def test_sleep_and_closing_unmap_the_memory(tiny):
    from cuda.bindings import driver

    def is_mapped(address):
        status, handle = driver.cuMemRetainAllocationHandle(address)
        if status == driver.CUresult.CUDA_SUCCESS:
            driver.cuMemRelease(handle)
        return status == driver.CUresult.CUDA_SUCCESS

    before = torch.cuda.memory_allocated()
    with small_llm(tiny, enable_sleep_mode=True, kv_cache_memory_bytes=2**30) as llm:
        tensors = engine_of(llm).cache.tensors[-1], engine_of(llm).model.lm_head.weight
        addresses = [tensor.data_ptr() for tensor in tensors]
        assert torch.cuda.memory_allocated() - before < 2**28
        llm.sleep()
        llm.wake_up(["weights"])
        assert list(map(is_mapped, addresses)) == [False, True]
    assert not any(map(is_mapped, addresses))
