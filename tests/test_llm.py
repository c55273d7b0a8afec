"""Chats' default length, streams, jobs with adapters, and `repr`."""

import json
import shutil

import pytest

from stepgraph import LLM, SamplingParams
from tests.checkpoints import EOS, VOCAB_SIZE
from tests.engines import DEVICE, complete, greedy, run, small_llm
from tests.runtime.lora.adapters import KINDS, save_adapter

CHAT = [{"role": "user", "content": "The tide"}]


def stating(tiny, tmp_path, **fields):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(fields))
    return folder


@pytest.mark.parametrize(
    ("fields", "of_generate", "of_chat"),
    [({}, 16, None), ({"max_new_tokens": 20}, 20, 20), ({"min_new_tokens": 18}, 18, None)],
)
def test_only_a_stated_limit_cuts_a_chat_short(tiny, tmp_path, fields, of_generate, of_chat):
    folder = stating(tiny, tmp_path, suppress_tokens=[EOS], temperature=0, **fields)
    with small_llm(folder, max_model_len=64) as llm:
        (output,) = llm.chat(CHAT, use_tqdm=False)
        (answer,) = output.outputs
        assert len(answer.token_ids) == (of_chat or 64 - len(output.prompt_token_ids))
        assert "".join(llm.stream_chat(CHAT)) == answer.text
        assert len(complete(llm, "The tide", None).token_ids) == of_generate
        (limited,) = llm.chat(CHAT, SamplingParams(), use_tqdm=False)
        assert len(limited.outputs[0].token_ids) == 16


def test_chats_without_a_limit_take_only_the_blocks_that_they_fill(tiny, tmp_path):
    """The cache holds one full context, yet eight chats run at once and none is preempted."""
    ends = list(range(1, VOCAB_SIZE, 3))
    folder = stating(tiny, tmp_path, eos_token_id=ends)
    with small_llm(folder, num_gpu_blocks_override=16) as llm:
        outputs = llm.chat([CHAT] * 100, use_tqdm=False)
    assert {output.outputs[0].finish_reason for output in outputs} == {"stop"}
    assert not any(output.metrics.num_preemptions for output in outputs)
    first_end = min(output.metrics.finished_time for output in outputs)
    assert sum(output.metrics.first_scheduled_time < first_end for output in outputs) > 1


def test_a_streamed_chat_is_the_chat_with_the_same_options(llm):
    options = {
        "chat_template": "{{ greeting }}{% for m in messages %}{{ m.content }}{% endfor %}",
        "chat_template_kwargs": {"greeting": "Herons. "},
    }
    (expected,) = llm.chat(CHAT, greedy(9), use_tqdm=False, **options)
    stream = llm.stream_chat(CHAT, greedy(9), **options)
    assert "".join(stream) == expected.outputs[0].text
    assert stream.output.prompt == "Herons. The tide"
    assert stream.output.prompt_token_ids == expected.prompt_token_ids
    with pytest.raises(ValueError, match="one conversation, not 2"):
        llm.stream_chat([CHAT, CHAT])


def test_an_exhausted_stream_has_its_finish_reason_and_counts(llm):
    prompt = {"prompt_token_ids": [5, 6, 7]}
    tokens = complete(llm, prompt, greedy(9)).token_ids
    stopping = greedy(9, stop_token_ids=[tokens[4]])
    cases = [(greedy(9), "length", 9), (stopping, "stop", tokens.index(tokens[4]) + 1)]
    for params, reason, count in cases:
        stream = llm.stream(prompt, params)
        assert (stream.finish_reason, stream.num_output_tokens) == (None, None)
        list(stream)
        assert next(stream, None) is None
        stream.close()
        assert stream.finish_reason == reason
        assert (stream.num_prompt_tokens, stream.num_output_tokens) == (3, count)


def test_closing_or_dropping_a_stream_aborts_it(llm):
    def num_running():
        return len(llm.executor.engine.core.scheduler.running)

    closed, dropped = (llm.stream_chat(CHAT, greedy(200)) for _ in range(2))
    assert next(closed) and next(dropped) and num_running() == 2
    closed.close()
    del dropped
    complete(llm, "The tide", greedy(2))
    assert (num_running(), list(closed), closed.output) == (0, [], None)


def test_messages_in_place_of_a_prompt_point_to_chat(llm):
    for messages in (CHAT, [CHAT, CHAT], CHAT[0], {"messages": CHAT}):
        with pytest.raises(ValueError, match="use chat"):
            llm.generate(messages)
    with pytest.raises(ValueError, match="stream_chat"):
        llm.stream(CHAT)


def test_a_job_names_its_own_adapter(tiny, tmp_path):
    own, common = (save_adapter(tiny, tmp_path / str(x), x, **KINDS["blocks"]) for x in range(2))
    job = ("The tide", greedy(6))
    with small_llm(tiny, enable_lora=True) as llm:
        expected = run(llm, [job[0]] * 3, job[1], lora_request=[own, common, common])
        jobs = [(*job, own), (*job, None), job, (*job, "own"), "ab"]
        outputs = dict(llm.generate_unordered(jobs, lora_request=common))
    assert expected[0].outputs != expected[1].outputs
    assert [outputs[x].outputs for x in range(3)] == [output.outputs for output in expected]
    assert str(outputs[3]).startswith("lora_request must be a LoRARequest")
    assert str(outputs[4]).startswith("a job must be (prompt, params) or")


def test_repr(tiny):
    with small_llm(tiny) as llm:
        assert repr(llm) == f"<LLM '{tiny}', float32 on {DEVICE}, max_model_len=256>"
    assert repr(llm) == f"<LLM '{tiny}', closed>"
    assert repr(LLM.__new__(LLM)) == "<LLM not loaded>"
