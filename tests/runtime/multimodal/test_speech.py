import json
import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from stepgraph import LLM, SamplingParams, StructuredOutputsParams, compilation_counter
from stepgraph.compile.garbage_collection import gc_disabled
from tests.checkpoints import VOCAB_SIZE
from tests.engines import (
    engine_of,
    finish_requests,
    graphs_of,
    greedy,
    metric,
    prepare_requests,
    run,
    sampled,
    small_llm,
    tokens_of,
)
from tests.marks import slow
from tests.runtime.multimodal.checkpoints import (
    SAMPLE_RATE,
    START,
    audio_logprob_error,
    reference,
    rewrite,
    save_whisper,
    sound,
)

WITH_LOGPROBS = greedy(8, logprobs=3)


def audio_prompt(audio, ids=(START, 9)):
    return {"prompt_token_ids": list(ids), "multi_modal_data": {"audio": audio}}


def speech_llm(folder, **arguments):
    return small_llm(folder, **{"max_model_len": 96, "max_num_batched_tokens": 32} | arguments)


@pytest.fixture(scope="module")
def shared(whisper):
    with speech_llm(whisper, enable_sleep_mode=True) as llm:
        yield llm


@pytest.fixture
def encoded(shared, monkeypatch):
    """The number of clips in each run of the encoder."""
    shared.reset_prefix_cache()
    counts, encoder = [], engine_of(shared).model.encoder
    embed = encoder.embed
    monkeypatch.setattr(encoder, "embed", lambda x: counts.append(len(x)) or embed(x))
    return counts


@pytest.mark.parametrize("mode", [0, slow(2), pytest.param(3, marks=pytest.mark.gpu)])
def test_it_matches_transformers_through_chunks_and_preemption(whisper, mode):
    clips = [sound(seconds, seed) for seed, seconds in enumerate((2, 0.01, 1.3, 2, 0.7))]
    texts = [[START, *range(10, 10 + count)] for count in (0, 3, 45, 15, 1)]
    prompts = [
        audio_prompt((clip, SAMPLE_RATE), ids) for clip, ids in zip(clips, texts, strict=True)
    ]
    params = [sampled(45, seed=index, logprobs=3, n=1 + index % 2) for index in range(5)]
    with speech_llm(whisper, compilation_config=mode, num_gpu_blocks_override=27) as llm:
        outputs = run(llm, prompts, params)
        assert metric(llm, "num_preemptions")
        assert metric(llm, "kv_cache_usage_perc") == 0
    for clip, output in zip(clips, outputs, strict=True):
        assert audio_logprob_error(whisper, clip, output) < 2e-3
    assert audio_logprob_error(whisper, clips[3], outputs[0]) > 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}], ids=str)
def test_fused_kernels_in_half_precision_stay_close(whisper, options):
    clips = [sound(2, seed) for seed in range(9)]
    with speech_llm(whisper, compilation_config=3, dtype="auto", **options) as llm:
        outputs = run(llm, [audio_prompt(clip) for clip in clips], WITH_LOGPROBS)
        with compilation_counter.expect(num_graphs_seen=0):
            run(llm, audio_prompt(clips[0][:99]), WITH_LOGPROBS)
        graphs = graphs_of(llm)
        assert any(key.decode and key.sampler_level is not None for key in graphs)
    errors = [audio_logprob_error(whisper, *pair) for pair in zip(clips, outputs, strict=True)]
    assert max(errors) < (0.8 if options else 0.05)


def test_the_encoder_runs_once_a_clip_and_in_batches(shared, encoded):
    prompts = [audio_prompt(sound(1, seed), [START, *range(10, 12)]) for seed in (0, 1, 2, 0)]
    run(shared, prompts, sampled(3, n=2))
    assert encoded == [3]
    assert tokens_of(run(shared, prompts[1], greedy(3))) and encoded == [3]


def test_a_prefix_is_reused_only_with_the_same_audio(shared, whisper):
    ids, clips = [START, *range(10, 50)], [sound(1, 7), sound(1, 8), sound(1, 7)]
    outputs = [run(shared, audio_prompt(clip, ids), WITH_LOGPROBS)[0] for clip in clips]
    assert [x.num_cached_tokens for x in outputs] == [0, 0, 32]
    assert audio_logprob_error(whisper, clips[2], outputs[2]) < 2e-3


def test_a_finished_request_frees_its_audio_at_once(shared):
    with gc_disabled():
        requests = prepare_requests(shared, audio_prompt(sound(1)), greedy(3))
        audio = weakref.ref(requests[0].media)
        finish_requests(shared, requests)
        del requests
        assert audio() is None


def test_every_form_of_prompt(shared):
    data, ids = {"audio": (sound(1), SAMPLE_RATE)}, shared.get_tokenizer().encode("The tide")[1:]
    source = {"prompt": "", "multi_modal_data": data}
    forms = [
        {"prompt": "The tide", "multi_modal_data": data},
        {"encoder_prompt": source, "decoder_prompt": "The tide"},
        {"encoder_prompt": source, "decoder_prompt": {"prompt_token_ids": [START, *ids]}},
        {"encoder_prompt": source, "decoder_prompt": None},
        {"multi_modal_data": {"audio": [data["audio"]]}},
    ]
    outputs = run(shared, forms, greedy(6))
    assert [x.prompt_token_ids for x in outputs] == [[START, *ids]] * 3 + [[START]] * 2
    tokens = tokens_of(outputs)
    assert tokens[0] == tokens[1] == tokens[2] and tokens[3] == tokens[4]


def test_rates_channels_types_and_files_are_converted(shared, tmp_path):
    import soundfile

    clip, fast = sound(1.5), sound(1.5, rate=44100)
    stereo = np.stack([1.2 * fast, 0.8 * fast], 1)
    soundfile.write(tmp_path / "a b.flac", stereo, 44100, "PCM_24")
    forms = [
        (stereo, 44100), (torch.from_numpy(stereo.T), 44100.0), [clip.tolist(), SAMPLE_RATE],
        ((clip * 32768).astype(np.int16), SAMPLE_RATE), clip.astype(np.float64),
        tmp_path / "a b.flac",
        (tmp_path / "a b.flac").read_bytes(), (tmp_path / "a b.flac").as_uri(),
    ]  # fmt: skip
    for request in prepare_requests(shared, [audio_prompt(form) for form in forms], WITH_LOGPROBS):
        assert np.abs(request.media - clip)[50:-50].max() < 1e-3


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (audio_prompt(sound(2.5)), "lasts 2.5 s, and the model hears 2 s"),
        (audio_prompt((np.zeros(16001), 8000)), r"lasts 2\.000125 s"),
        (audio_prompt(np.zeros(0)), "is empty"),
        (audio_prompt(np.array([0, np.nan])), "NaN"),
        (audio_prompt((sound(1), 0)), "sample rate"),
        (audio_prompt(np.zeros((20, 20))), "number of channels"),
        (audio_prompt({"array": 1}), "the audio must be"),
        (audio_prompt([sound(1), sound(1)]), "one clip a prompt, not 2"),
        (audio_prompt(b"RIFF and no more"), "cannot read the bytes"),
        (audio_prompt("no/such.wav"), "No such file"),
        (audio_prompt("https://example.invalid/a.wav"), "is not fetched"),
        ("Only text", "one clip a prompt, not 0"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, "this model takes 'audio'"),
        ({"encoder_prompt": {"prompt": "a"}, "decoder_prompt": "b"}, "takes only audio"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_audio_is_refused_before_any_work(shared, encoded, prompt, message):
    with pytest.raises(ValueError, match=f"prompt 1: .*{message}"):
        run(shared, [audio_prompt(sound(1)), prompt], WITH_LOGPROBS)
    assert not encoded


def test_a_missing_library_is_named_only_where_it_is_needed(shared, monkeypatch):
    for module, audio in (("soxr", (sound(1), 22050)), ("soundfile", b"RIFF")):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(ValueError, match=f"needs {module}.*audio extra"):
            run(shared, audio_prompt(audio), WITH_LOGPROBS)
    assert run(shared, audio_prompt(sound(1)), WITH_LOGPROBS)[0].finished


def test_arguments_that_cannot_work_are_refused(whisper, llm):
    for name, value in (("enable_lora", True), ("runner", "pooling"), ("image_cache_bytes", 1)):
        with pytest.raises(ValueError, match=f"{name} cannot be used with Whisper"):
            speech_llm(whisper, **{name: value})
    with pytest.raises(ValueError, match="this model takes only text"):
        run(llm, audio_prompt(sound(1)), WITH_LOGPROBS)


def test_with_a_grammar_sleep_and_new_weights(shared, whisper, tmp_path):
    choices, clip = StructuredOutputsParams(choice=["tar", "rope"]), sound(1)
    (output,) = run(shared, audio_prompt(clip), SamplingParams(structured_outputs=choices))
    assert output.outputs[0].text in ("tar", "rope")
    retrained = save_whisper(tmp_path, seed=1)
    shared.sleep(2), shared.wake_up()
    shared.load_weights(load_file(retrained / "model.safetensors"))
    (output,) = run(shared, audio_prompt(clip), WITH_LOGPROBS)
    shared.reload_weights(whisper)
    assert audio_logprob_error(retrained, clip, output) < 2e-3


LANGUAGES = {"<|en|>": 501, "<|de|>": 502, "<|fr|>": 503}
TRANSCRIBE, TRANSLATE, NO_TIMESTAMPS = 505, 507, VOCAB_SIZE - 1
ENGLISH_ONLY = {
    "decoder_start_token_id": START,
    "eos_token_id": 1,
    "pad_token_id": 1,
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "suppress_tokens": list(range(1, VOCAB_SIZE, 2)),  # as in published lists, the tasks too
    "begin_suppress_tokens": [token for token in range(VOCAB_SIZE) if token % 10],
}
MULTILINGUAL = ENGLISH_ONLY | {
    "is_multilingual": True,
    "lang_to_id": LANGUAGES,
    "task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE},
    "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
}


def with_generation_config(folder, destination, fields):
    shutil.copytree(folder, destination)
    (destination / "generation_config.json").write_text(json.dumps(fields))
    return destination


def transcribed(folder, clip, length, **options):
    """The first tokens of transformers' sequence, from its start token on."""
    model, extractor = reference(folder)
    features = extractor(clip, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    result = model.generate(
        features, max_new_tokens=length, return_dict_in_generate=True, **options
    )
    return result["sequences"][0, :length].tolist()


def sequence_of(output):
    return output.prompt_token_ids + output.outputs[0].token_ids


@pytest.mark.parametrize(
    "fields",
    [
        MULTILINGUAL,
        MULTILINGUAL | {"language": "german", "task": "translate"},
        MULTILINGUAL | {"forced_decoder_ids": None},
        ENGLISH_ONLY | {"forced_decoder_ids": [[1, NO_TIMESTAMPS]]},
    ],
    ids=["detected language", "fine-tuned", "no task", "English only"],
)
def test_audio_alone_gives_transformers_tokens(whisper, tmp_path, fields):
    folder = with_generation_config(whisper, tmp_path / "edited", fields)
    clips = [sound(1, seed) for seed in range(2)]
    with speech_llm(folder) as llm:
        outputs = run(llm, [{"multi_modal_data": {"audio": clip}} for clip in clips], greedy(9))
    for clip, output in zip(clips, outputs, strict=True):
        assert sequence_of(output) == transcribed(folder, clip, 10)


def test_suppression_with_each_prompt_logprobs_grammars_and_preemption(whisper, shared, tmp_path):
    folder = with_generation_config(whisper, tmp_path / "edited", MULTILINGUAL)
    clips = [sound(1, seed) for seed in range(3)]
    whole = [START, LANGUAGES["<|de|>"], TRANSCRIBE, NO_TIMESTAMPS]
    prompts = [
        audio_prompt(clips[0], whole),
        audio_prompt(clips[1], whole[:2]),
        audio_prompt(clips[2], whole),
    ]
    choices = StructuredOutputsParams(choice=['"tar"', "{rope}"])
    with speech_llm(folder, num_gpu_blocks_override=26) as llm:
        outputs = run(llm, prompts, greedy(32))
        assert metric(llm, "num_preemptions")
        (scored,) = run(llm, prompts[0], WITH_LOGPROBS)
        (allowed,) = run(llm, prompts[0], greedy(2, allowed_token_ids=[TRANSLATE]))
        (chosen,) = run(llm, prompts[0], SamplingParams(structured_outputs=choices))
    for clip, output in zip(clips, outputs, strict=True):
        ours = sequence_of(output)
        assert ours == transcribed(folder, clip, len(ours), language="de")
    assert tokens_of(outputs[:1]) != tokens_of(run(shared, prompts[0], greedy(32)))
    assert scored.outputs[0].token_ids == outputs[0].outputs[0].token_ids[:8]
    assert audio_logprob_error(folder, clips[0], scored) < 2e-3
    assert allowed.outputs[0].token_ids == [TRANSLATE] * 2
    assert chosen.outputs[0].text in choices.choice


@pytest.mark.parametrize(
    ("name", "value"),
    [("chunk_length", 1), ("feature_size", 128), ("padding_value", 0.5), ("padding_side", "left")],
)
def test_another_feature_extractor_is_refused(whisper, tmp_path, name, value):
    folder = shutil.copytree(whisper, tmp_path / "edited")
    rewrite(folder / "preprocessor_config.json", **{name: value})
    with pytest.raises(ValueError, match=f"{name} in preprocessor_config.json"):
        speech_llm(folder)


def test_the_extractor_in_a_processors_file_goes_first(whisper, tmp_path):
    from transformers import WhisperFeatureExtractor

    folder = shutil.copytree(whisper, tmp_path / "edited")
    nested = {"feature_extractor": WhisperFeatureExtractor(chunk_length=2, n_fft=512).to_dict()}
    (folder / "processor_config.json").write_text(json.dumps(nested))
    assert WhisperFeatureExtractor.from_pretrained(folder).n_fft == 512
    with pytest.raises(ValueError, match=r"n_fft in processor_config\.json"):
        speech_llm(folder)


@pytest.mark.slow
@pytest.mark.network
def test_real_weights_match_transformers():
    """The clip was made by eSpeak NG, at 22,050 Hz."""
    name, path = "openai/whisper-tiny", Path(__file__).with_name("speech.ogg")
    text = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    prompt = {"prompt": text, "multi_modal_data": {"audio": path}}
    params = SamplingParams(temperature=0, max_tokens=20, logprobs=3)
    with LLM(name, dtype="float32", enforce_eager=True, max_num_seqs=2) as llm:
        (output,), (request,) = run(llm, prompt, params), prepare_requests(llm, prompt, params)
        tone = 0.3 * np.sin(
            2 * np.pi * 440 * np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE, dtype=np.float32
        )
        data = {"multi_modal_data": {"audio": tone}}
        prompted, bare = run(llm, [data | {"prompt": text}, data], params)
    assert prompted.outputs[0].text == " You"
    assert sequence_of(prompted) == transcribed(name, tone, 20, language="en")
    assert sequence_of(bare) == transcribed(name, tone, 21)
    assert output.outputs[0].text.endswith(" nice today.")
    assert audio_logprob_error(name, request.media, output) < 2e-3
    model, extractor = reference(name)
    features = extractor(
        request.media, sampling_rate=SAMPLE_RATE, return_tensors="pt"
    ).input_features
    assert model.generate(features, language="en")[0].tolist() == output.outputs[0].token_ids[:-1]
