"""An exception in a user's logits processor ends the requests that use it, and no others."""

import pytest
import torch

from stepgraph import LogitsProcessor
from tests.engines import complete, engine_of, greedy, metric, prompts_of, run, run_ahead, small_llm

PROMPTS = prompts_of(5, 9, 20)


class Fragile(LogitsProcessor):
    """Forces token 7. It raises in the method that a request's `extra_args` name."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.fails_in = {}

    def wanted_by(self, params):
        return bool(params.extra_args)

    def admit(self, slot, params):
        if params.extra_args["fails_in"] == "admit":
            raise KeyError("no such table")
        self.fails_in[slot] = params.extra_args["fails_in"]

    def apply(self, scores, rows):
        for row in rows.active.nonzero()[:, 0].tolist():
            num_generated = rows.lengths[row] - rows.prompt_lengths[row]
            if self.fails_in[int(rows.slots[row])] == "apply" and num_generated >= 3:
                raise KeyError("no such table")
            scores[row, 7] += 1000


def using(fails_in=None, **fields):
    return greedy(extra_args={"fails_in": fails_in}, **fields)


@pytest.fixture(
    scope="module", params=[None, {"method": "ngram", "back_off": False}], ids=["plain", "drafts"]
)
def fragile(request, tiny):
    with small_llm(tiny, logits_processors=[Fragile], speculative_config=request.param) as llm:
        run_ahead(llm)
        yield llm
        assert metric(llm, "kv_cache_usage_perc") == 0
        assert not engine_of(llm).core.output_processor.unfinished_requests


def test_an_exception_in_admit_ends_that_request(fragile, llm, caplog):
    failed, user, other = run(fragile, PROMPTS, [using("admit", n=2), using(), greedy()])
    for completion in failed.outputs:
        assert (completion.finish_reason, completion.token_ids) == ("error", [])
        assert completion.stop_reason == "Fragile.admit raised KeyError: 'no such table'"
    assert 'raise KeyError("no such table")' in caplog.text  # the traceback
    assert user.outputs[0].token_ids == [7] * 12
    assert other.outputs[0] == complete(llm, PROMPTS[2], greedy())


def test_a_failure_does_not_look_through_the_other_requests(fragile, monkeypatch):
    """Or a job in which every request fails would take quadratic time."""

    class Unsearchable(dict):
        def __iter__(self):
            raise AssertionError("all unfinished sequences were searched")

    monkeypatch.setattr(engine_of(fragile).core.output_processor, "unfinished", Unsearchable())
    outputs = run(fragile, PROMPTS * 4, using("admit"))
    assert [output.outputs[0].finish_reason for output in outputs] == ["error"] * 12


def test_an_exception_in_apply_ends_the_steps_requests_that_use_it(fragile, llm):
    outputs = run(fragile, PROMPTS, [using("apply"), using(), greedy()])
    failed, user, other = (output.outputs[0] for output in outputs)
    for completion in (failed, user):
        assert (completion.finish_reason, completion.token_ids) == ("error", [7] * 3)
        assert completion.stop_reason == "Fragile.apply raised KeyError: 'no such table'"
    assert other == complete(llm, PROMPTS[2], greedy())
    assert complete(fragile, PROMPTS[0], using()).token_ids == [7] * 12


def test_the_exception_does_not_reach_the_call_that_runs_the_step(fragile, llm):
    stream = fragile.stream(PROMPTS[0], using("apply"))
    next(stream, None)
    assert complete(fragile, PROMPTS[2], greedy()) == complete(llm, PROMPTS[2], greedy())
    with pytest.raises(RuntimeError, match=r"Fragile\.apply raised KeyError"):
        list(stream)


class Broken(LogitsProcessor):
    capturable = True
    has_been_used = False

    def wanted_by(self, params):
        return (params.extra_args or {}).get("use") == type(self).__name__

    def admit(self, slot, params):
        self.has_been_used = True

    def apply(self, scores, rows):
        if self.has_been_used:
            raise ZeroDivisionError


class Force(Broken):
    def apply(self, scores, rows):
        scores[:, 7] += 1000 * rows.active


def test_a_capturable_processor_that_raises_is_never_replayed_as_if_it_had_run(tiny):
    params = [greedy(extra_args={"use": name}) for name in ("Broken", "Force")]
    with small_llm(tiny, logits_processors=[Broken, Force]) as llm:
        for _ in range(2):
            broken, forced = (x.outputs[0] for x in run(llm, PROMPTS[:2], params))
            assert (broken.finish_reason, broken.token_ids) == ("error", [])
            assert forced.token_ids == [7] * 12
        with pytest.raises(ZeroDivisionError):
            llm.warmup()


class Waits(Force):
    """It claims to be capturable, and reads a tensor on the host."""

    def apply(self, scores, rows):
        if rows.active.any():
            super().apply(scores, rows)


@pytest.mark.gpu
def test_a_processor_that_breaks_a_capture_costs_other_requests_nothing(tiny, llm):
    params = [greedy(extra_args={"use": "Waits"}), greedy()]
    with small_llm(tiny, logits_processors=[Waits]) as custom:
        failed, other = (x.outputs[0] for x in run(custom, PROMPTS[:2], params))
        assert failed.finish_reason == "error" and "Waits.apply raised" in failed.stop_reason
        assert other == complete(llm, PROMPTS[1], greedy())
        assert complete(custom, PROMPTS[0], params[0]).token_ids == [7] * 12
    assert torch.rand(1, device="cuda") < 1  # it raises if torch thinks that it is still capturing
