"""`generate` with timestamps, against transformers."""

import pytest
import torch

from stepgraph import SamplingParams
from tests.engines import graphs_of, metric, run, small_llm
from tests.marks import slow
from tests.runtime.multimodal.checkpoints import SAMPLE_RATE, START, reference
from tests.transcription.checkpoints import (
    ENGLISH_ONLY,
    FIRST_TIMESTAMP,
    LANGUAGES,
    MULTILINGUAL,
    NO_TIMESTAMPS,
    TRANSCRIBE,
    save_transcriber,
    syllables,
    transformers_tokens,
)

GERMAN = [START, LANGUAGES["<|de|>"], TRANSCRIBE]
TIMESTAMPS = {"return_timestamps": True}


def audio_prompt(clip, ids):
    return {"prompt_token_ids": ids, "multi_modal_data": {"audio": clip}}


def greedy(max_tokens, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **fields)


def sequence_of(output):
    return output.prompt_token_ids + output.outputs[0].token_ids


def allowed_by_transformers(folder, clip, token_ids):
    """Its logits for each of `token_ids` after `GERMAN`, with its own processors applied."""
    from transformers.generation import (
        SuppressTokensLogitsProcessor,
        WhisperTimeStampLogitsProcessor,
    )

    model, extractor = reference(folder)
    features = extractor(clip, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    ids = torch.tensor([GERMAN + token_ids])
    with torch.no_grad():
        logits = model(features, decoder_input_ids=ids).logits
    suppress = SuppressTokensLogitsProcessor(MULTILINGUAL["suppress_tokens"])
    rules = WhisperTimeStampLogitsProcessor(model.generation_config, len(GERMAN))
    ends = range(len(GERMAN), ids.shape[1])
    return torch.cat([rules(ids[:, :x], suppress(ids, logits[:, x - 1])) for x in ends]).isfinite()


@pytest.mark.parametrize("mode", [0, pytest.param(3, marks=pytest.mark.gpu)])
def test_tokens_match_through_preemption_and_forks(transcriber, mode):
    clips = [syllables(2, seed) for seed in range(4)]
    prompts = [GERMAN, [*GERMAN, NO_TIMESTAMPS], [START], GERMAN]
    forked = SamplingParams(n=3, seed=1, max_tokens=30, temperature=2)
    params = [greedy(30), greedy(30), greedy(30, extra_args=TIMESTAMPS), forked]
    arguments = {"max_model_len": 96, "num_gpu_blocks_override": 27, "compilation_config": mode}
    with small_llm(transcriber, **arguments) as llm:
        timed, untimed, detected, sampled = run(
            llm, list(map(audio_prompt, clips, prompts)), params
        )
        assert metric(llm, "num_preemptions")
        assert not torch.cuda.is_available() or any(key.decode for key in graphs_of(llm))

    assert sequence_of(timed) == transformers_tokens(
        transcriber, clips[0], 30, language="de", **TIMESTAMPS
    )
    assert sum(token >= FIRST_TIMESTAMP for token in sequence_of(timed)) >= 3
    assert sequence_of(untimed) == transformers_tokens(
        transcriber, clips[1], 30, language="de", return_timestamps=False
    )
    assert sequence_of(detected) == transformers_tokens(transcriber, clips[2], 28, **TIMESTAMPS)
    assert len({tuple(x.token_ids) for x in sampled.outputs}) == 3
    for completion in sampled.outputs:
        allowed = allowed_by_transformers(transcriber, clips[3], completion.token_ids)
        assert allowed.gather(1, torch.tensor(completion.token_ids)[:, None]).all()


def test_a_prompt_may_hold_the_transcripts_beginning(speech_llm):
    clip = syllables(2)
    (whole,) = run(speech_llm, audio_prompt(clip, GERMAN), greedy(None, logprobs=1))
    prompts = [audio_prompt(clip, sequence_of(whole)[:length]) for length in range(4, 9)]
    for output in run(speech_llm, prompts, greedy(None)):
        assert sequence_of(output) == sequence_of(whole)


@pytest.mark.parametrize(
    ("fields", "extra_args"),
    [slow(ENGLISH_ONLY, TIMESTAMPS), slow(MULTILINGUAL | TIMESTAMPS, None)],
    ids=["English only", "the checkpoint's default"],
)
def test_audio_alone_gets_timestamps(tmp_path, fields, extra_args):
    folder = save_transcriber(tmp_path, fields)
    clip = syllables(2)
    with small_llm(folder, max_model_len=96) as llm:
        (output,) = run(llm, audio_prompt(clip, [START]), greedy(12, extra_args=extra_args))
        (result,) = llm.transcribe(clip, temperature=0, use_tqdm=False)
    assert sequence_of(output) == transformers_tokens(folder, clip, 12, **TIMESTAMPS)[:13]
    assert NO_TIMESTAMPS not in sequence_of(output)
    assert result.segments and f"<|{result.language}|>" in LANGUAGES


def test_a_request_that_contradicts_itself_is_refused(speech_llm):
    clip = syllables(1)
    with pytest.raises(ValueError, match="return_timestamps cannot go with"):
        run(
            speech_llm,
            audio_prompt(clip, [*GERMAN, NO_TIMESTAMPS]),
            greedy(2, extra_args=TIMESTAMPS),
        )
    with pytest.raises(ValueError, match="return_timestamps in extra_args must be True or False"):
        run(speech_llm, audio_prompt(clip, GERMAN), greedy(2, extra_args={"return_timestamps": 1}))
