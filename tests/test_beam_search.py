"""`LLM.beam_search`, against transformers."""

import json
import shutil

import pytest
import torch

from stepgraph import BeamSearchParams
from tests.checkpoints import reference_logits, reference_model, tokenizer
from tests.engines import metric, prompts_of, small_llm

PROMPTS = [prompt["prompt_token_ids"] for prompt in prompts_of(3, 20, 40)]


def beams_of_transformers(folder, prompt, width, max_tokens, eos=None):
    """The sequences and their logprobs."""
    result = reference_model(folder).generate(
        torch.tensor([prompt]), num_beams=width, num_return_sequences=width, do_sample=False,
        max_new_tokens=max_tokens, eos_token_id=eos, pad_token_id=0, length_penalty=0.0,
        attention_mask=torch.ones(1, len(prompt)), return_dict_in_generate=True, output_scores=True,
    )  # fmt: skip
    return result.sequences.tolist(), result.sequences_scores.tolist()


@pytest.mark.parametrize("concurrency_limit", [None, 2])
def test_beams_match_transformers(llm, tiny, concurrency_limit):
    params = BeamSearchParams(4, 6, ignore_eos=True)
    outputs = llm.beam_search(PROMPTS, params, concurrency_limit=concurrency_limit)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        tokens, logprobs = beams_of_transformers(tiny, prompt, 4, 6)
        assert [beam.tokens for beam in output.sequences] == tokens
        assert [beam.cum_logprob for beam in output.sequences] == pytest.approx(logprobs, abs=1e-3)
        for beam in output.sequences:
            chosen = [x[token] for x, token in zip(beam.logprobs, beam.tokens[-6:], strict=True)]
            assert sum(x.logprob for x in chosen) == pytest.approx(beam.cum_logprob)
            assert (beam.text, beam.finish_reason) == (tokenizer().decode(beam.tokens), "length")


def test_a_beam_ends_at_eos(tiny, tmp_path):
    prompt = PROMPTS[1]
    eos = int(reference_logits(tiny, prompt)[-1, :400].argmax())
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos}))
    with small_llm(folder, logprobs_mode="processed_logprobs") as llm:
        (output,) = llm.beam_search(prompt, BeamSearchParams(3, 5, length_penalty=0))
        best = output.sequences[0]
        (tokens, *_), (logprob, *_) = beams_of_transformers(tiny, prompt, 3, 5, eos)
        assert best.tokens == tokens[: len(best.tokens)] == [*prompt, eos]
        assert best.cum_logprob == pytest.approx(logprob, abs=1e-3)
        assert (best.text, best.finish_reason) == (tokenizer().decode(prompt), "stop")

        # No longer sequence can be more likely, so the search stops.
        before = metric(llm, "generation_tokens")
        params = BeamSearchParams(1, 100, length_penalty=0, include_stop_str_in_output=True)
        (output,) = llm.beam_search(prompt, params)
        assert output.sequences[0].text == tokenizer().decode([*prompt, eos])
        assert metric(llm, "generation_tokens") - before <= 2
        with pytest.raises(ValueError, match=r"beam_width=11 needs LLM\(max_logprobs=22\)"):
            llm.beam_search(prompt, BeamSearchParams(11, 1))


def test_beams_end_with_the_context(llm):
    (output,) = llm.beam_search(prompts_of(254), BeamSearchParams(2, 9, ignore_eos=True))
    assert [len(beam.tokens) for beam in output.sequences] == [256, 256]
    assert llm.beam_search([], BeamSearchParams(2, 9)) == []


def test_bad_input_is_refused_before_any_work(llm):
    before = metric(llm, "prompt_tokens")
    with pytest.raises(ValueError, match="prompt 1: the prompt is empty"):
        llm.beam_search(["fine", ""], BeamSearchParams(2, 2), concurrency_limit=1)
    with pytest.raises(ValueError, match="a prompt has 'multi_modal_data'"):
        llm.beam_search({"prompt": "a", "multi_modal_data": {"image": 1}}, BeamSearchParams(2, 2))
    with pytest.raises(ValueError, match="params must be a BeamSearchParams"):
        llm.beam_search("a", None)
    assert metric(llm, "prompt_tokens") == before
