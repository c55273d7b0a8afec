import shutil

import numpy as np
import pytest
import torch

from stepgraph import compilation_counter
from stepgraph.benchmarks.floor import kv_cache_bytes
from stepgraph.cli.main import main
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.cohere_asr.conformer import Conformer
from stepgraph.models.families.cohere_asr.model import CohereAsr
from stepgraph.models.families.cohere_asr.spectrogram import NormalizedLogMel
from stepgraph.models.registry import build_model
from stepgraph.runtime.multimodal.audio.encoder import AudioEncoder
from stepgraph.transcription.cutting import cut_into_clips
from tests.engines import DEVICE, engine_of, greedy, metric, run, sampled, small_llm, tokens_of
from tests.marks import slow
from tests.runtime.multimodal.checkpoints import SAMPLE_RATE, rewrite, sound
from tests.runtime.multimodal.cohere_asr import (
    MAX_SECONDS,
    as_published,
    feature_extractor,
    features_of,
    logprob_error,
    processor,
    prompt_ids,
    reference_tokens,
    save_cohere_asr,
)
from tests.server.servers import serving
from tests.transcription.checkpoints import syllables

WITH_LOGPROBS = greedy(8, logprobs=3)
TOLERANCE = 1e-3


def noisy(seconds, seed=0):
    """Tones alone would leave most mel bins to rounding errors, which normalizing amplifies."""
    tones = sound(seconds, seed)
    return tones + np.random.default_rng(seed).normal(0, 0.01, len(tones)).astype(np.float32)


def audio_prompt(audio, ids=None):
    return {"prompt_token_ids": ids or prompt_ids(), "multi_modal_data": {"audio": audio}}


def cohere_llm(folder, **arguments):
    return small_llm(folder, **{"max_model_len": 96, "max_num_batched_tokens": 32} | arguments)


def worst_error(folder, llm, clips):
    outputs = run(llm, [audio_prompt(clip) for clip in clips], WITH_LOGPROBS)
    return max(logprob_error(folder, *pair) for pair in zip(clips, outputs, strict=True))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_cohere_asr(tmp_path_factory.mktemp("cohere_asr"))


@pytest.fixture(scope="module")
def published(saved, tmp_path_factory):
    return as_published(saved, tmp_path_factory.mktemp("cohere_asr") / "published")


@pytest.fixture(scope="module")
def shared(published):
    with cohere_llm(published, enable_sleep_mode=True, max_num_batched_tokens=96) as llm:
        yield llm


@pytest.fixture
def encoded(shared, monkeypatch):
    """The number of clips in each run of the encoder."""
    shared.reset_prefix_cache()
    counts, encoder = [], engine_of(shared).model.encoder
    embed = encoder.embed
    monkeypatch.setattr(encoder, "embed", lambda x: counts.append(len(x)) or embed(x))
    return counts


@pytest.mark.parametrize("filters", ["transformers", slow("librosa")])
def test_features_match_transformers(filters):
    extractor = feature_extractor()
    if filters == "librosa":
        pytest.importorskip("librosa")
        extractor = type(extractor)()
    clips = [noisy(1.003), np.zeros(8000, np.float32), noisy(0.05, 1), noisy(2, 2) / 30]
    for clip, actual in zip(clips, NormalizedLogMel(128).to(DEVICE)(clips), strict=True):
        features = features_of(clip, extractor)
        expected = features["input_features"][features["attention_mask"]]
        if clip.any():
            torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0.01)
        else:  # all dither, which in its lowest bins is no larger than a rounding error
            assert (actual.cpu() - expected).abs().mean() < 0.02 * expected.abs().mean()


def test_clips_that_end_anywhere_in_a_frame_match_transformers(saved, shared):
    lengths = [*range(1280, 2721, 160), 1439, 480, MAX_SECONDS * SAMPLE_RATE]
    clips = [noisy(MAX_SECONDS, seed)[:length] for seed, length in enumerate(lengths)]
    assert worst_error(saved, shared, clips) < TOLERANCE


def test_the_padding_of_a_batch_on_a_gpu_reaches_no_clip(saved, shared, monkeypatch):
    (audio,) = [x for x in engine_of(shared).core.features if isinstance(x, AudioEncoder)]
    monkeypatch.setattr(audio, "_is_gpu", True)
    assert worst_error(saved, shared, [noisy(0.9, 1), noisy(1.4, 2)]) < TOLERANCE


def test_a_clip_too_short_for_transformers_is_extended_with_silence(saved, shared):
    clip = noisy(0.01)
    (output,) = run(shared, audio_prompt(clip), WITH_LOGPROBS)
    assert logprob_error(saved, np.pad(clip, (0, 160)), output) < 0.02


@pytest.mark.parametrize("mode", [0, slow(3)])
def test_it_matches_transformers_through_chunks_forks_and_preemption(saved, mode):
    clips = [noisy(seconds, seed) for seed, seconds in enumerate((6, 0.07, 1.28, 5.2, 2.7))]
    texts = [[*prompt_ids(), *range(20, 20 + count)] for count in (0, 3, 38, 15, 1)]
    prompts = [audio_prompt(*pair) for pair in zip(clips, texts, strict=True)]
    params = [sampled(45, seed=index, logprobs=3, n=1 + index % 2) for index in range(5)]
    with cohere_llm(saved, compilation_config=mode, num_gpu_blocks_override=20) as llm:
        outputs = run(llm, prompts, params)
        assert metric(llm, "num_preemptions")
        assert metric(llm, "kv_cache_usage_perc") == 0
        assert worst_error(saved, llm, [noisy(0.07, 9)]) < TOLERANCE  # one frame in all
    for clip, output in zip(clips, outputs, strict=True):
        assert logprob_error(saved, clip, output) < TOLERANCE
    assert logprob_error(saved, noisy(6, 1), outputs[0]) > 50 * TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}], ids=str)
def test_fused_kernels_in_half_precision_stay_close(saved, options):
    clips = [noisy(MAX_SECONDS - seed / 2, seed) for seed in range(12)]
    with cohere_llm(saved, compilation_config=3, dtype="auto", **options) as llm:
        assert engine_of(llm).plan.dtype is torch.bfloat16
        with compilation_counter.expect(num_graphs_seen=0):
            assert worst_error(saved, llm, clips) < (0.8 if options else 0.15)


@pytest.mark.slow
def test_transformers_own_names_and_other_settings(tmp_path):
    encoder = {"attention_bias": False, "convolution_bias": False, "scale_input": True}
    encoder |= {"conv_kernel_size": 5, "hidden_act": "gelu", "num_attention_heads": 3}
    folder = save_cohere_asr(tmp_path, 1, False, encoder, tie_word_embeddings=True)
    with cohere_llm(folder) as llm:
        assert worst_error(folder, llm, [noisy(1), noisy(2.1, 1)]) < TOLERANCE


def test_a_request_takes_only_the_blocks_that_its_clip_fills(saved):
    """A block for the tokens and one for the clip, where the longest clip takes five."""
    prompts = [audio_prompt(noisy(1, seed)) for seed in range(6)]
    with cohere_llm(saved, num_gpu_blocks_override=14, max_num_batched_tokens=64) as llm:
        outputs = run(llm, prompts, greedy(4))
        assert not metric(llm, "num_preemptions")
        assert kv_cache_bytes(llm, 1, 5) == 2 * (13 + 5) * 2 * 64 * 4
    starts = [output.metrics.first_scheduled_time for output in outputs]
    assert max(starts) < min(output.metrics.first_token_time for output in outputs)


def test_the_encoder_runs_once_a_clip_and_on_as_many_as_fit(shared, encoded, monkeypatch):
    monkeypatch.setattr(Conformer, "full_clips_per_batch", 1)
    clips = [noisy(1), noisy(2), noisy(1), noisy(2.5), noisy(3)]
    outputs = run(shared, [audio_prompt(clip) for clip in clips], greedy(3))
    assert encoded == [3, 1]
    assert tokens_of(outputs[:1]) == tokens_of(outputs[2:3])
    run(shared, audio_prompt(clips[1]), sampled(3, n=3))
    assert encoded == [3, 1]


def test_a_prefix_is_reused_only_with_the_same_audio(saved, shared):
    ids, clip = [*prompt_ids(), *range(20, 50)], noisy(2, 7)
    clips = [clip, clip[:16000], clip]
    outputs = [run(shared, audio_prompt(x, ids), WITH_LOGPROBS)[0] for x in clips]
    assert [x.num_cached_tokens for x in outputs] == [0, 0, 32]
    assert logprob_error(saved, clip, outputs[2]) < TOLERANCE


def test_the_start_token_is_added_unless_it_is_first(shared):
    """It is a space, which may also stand later in a prompt."""
    ids, data = prompt_ids(), {"multi_modal_data": {"audio": noisy(1)}}
    text = "".join(processor().tokenizer.convert_ids_to_tokens(ids[1:]))
    prompts = [
        {"prompt": text},
        {"prompt_token_ids": ids},
        {"prompt_token_ids": [*ids[1:], ids[0]]},
    ]
    outputs = run(shared, [prompt | data for prompt in prompts], greedy(1))
    assert [x.prompt_token_ids for x in outputs] == [ids, ids, [*ids, ids[0]]]


def test_a_clip_past_the_limit_is_refused(shared):
    with pytest.raises(ValueError, match=f"lasts 6.5 s, and the model hears {MAX_SECONDS} s"):
        run(shared, audio_prompt(noisy(6.5)), WITH_LOGPROBS)


def test_with_sleep_and_new_weights(saved, published, shared, tmp_path):
    retrained = save_cohere_asr(tmp_path / "saved", seed=1)
    shared.sleep(level=2)
    shared.wake_up()
    shared.reload_weights(as_published(retrained, tmp_path / "published"))
    error = worst_error(retrained, shared, [noisy(1)])
    shared.reload_weights(published)
    assert error < TOLERANCE
    assert worst_error(saved, shared, [noisy(1)]) < TOLERANCE


def test_the_defaults_are_the_published_shape():
    from transformers import CohereAsrConfig, CohereAsrForConditionalGeneration

    with torch.device("meta"):
        theirs = CohereAsrForConditionalGeneration(CohereAsrConfig())
    ours = build_model(CohereAsr, CohereAsr.read_config(ModelConfig({})))
    assert sum(x.numel() for x in ours.parameters()) == theirs.num_parameters()
    assert ours.encoder.max_frames == 438


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_key_value_heads": 2}, "num_key_value_heads=2"),
        ({"head_dim": 64}, "head_dim=64"),
        ({"attention_bias": False}, "attention_bias=False"),
        ({"encoder": {"att_context_size": [70, 13]}}, "att_context_size"),
        ({"encoder": {"n_heads": 7}}, "a divisor of 1280"),
        ({"encoder_config": {"subsampling_factor": 4}}, "subsampling_factor=4"),
        ({"encoder_config": {"conv_kernel_size": 8}}, "must be odd"),
        ({"encoder_config": [1]}, "encoder_config in config.json"),
        ({"transf_decoder": {"config_dict": {"pre_ln": False}}}, "pre_ln=False"),
    ],
)
def test_another_architecture_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        CohereAsr.read_config(ModelConfig(fields))


def test_another_feature_extractor_is_refused(published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "edited")
    rewrite(folder / "preprocessor_config.json", preemphasis=0.9)
    with pytest.raises(ValueError, match=r"preemphasis in preprocessor_config\.json"):
        cohere_llm(folder, skip_tokenizer_init=True)


@pytest.mark.parametrize(("language", "punctuation"), [("en", True), slow("ja", False)])
def test_a_long_recording_is_what_transformers_makes_of_its_pieces(
    saved, published, language, punctuation, monkeypatch
):
    # Random weights never end a transcript, which would split every piece again and again.
    monkeypatch.setattr("stepgraph.transcription.decoding._MIN_PART", 1)
    audio, ids = syllables(15) + noisy(15) / 10, prompt_ids(language, punctuation)
    with cohere_llm(published, max_model_len=16) as llm:
        options = {"language": language, "punctuation": punctuation, "temperature": 0}
        (result,) = llm.transcribe(audio, use_tqdm=False, **options)
    clips = list(cut_into_clips([audio], SAMPLE_RATE, MAX_SECONDS * SAMPLE_RATE))
    assert len(result.segments) == len(clips) > 2
    pieces = [reference_tokens(saved, clip.samples, ids, 6) for clip in clips]
    order = [(0, index) for index in range(len(pieces))]
    (text,) = processor().decode(
        pieces, skip_special_tokens=True, audio_chunk_index=order, language=language
    )
    assert result.text == text.strip() != ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": None}, "does not detect the language; give one of de, en, ja"),
        ({"language": "fr"}, "one of de, en, ja"),
        ({"task": "translate"}, "cannot translate"),
        ({"timestamps": True}, "no timestamps"),
        ({"prompt": "Marta"}, "prompt"),
    ],
)
def test_transcribe_refuses_what_the_model_lacks(shared, options, message):
    with pytest.raises(ValueError, match=message):
        shared.transcribe(noisy(1), use_tqdm=False, **{"language": "en"} | options)


@pytest.mark.slow
def test_the_command_and_the_server_give_what_transcribe_does(published, tmp_path, capfd):
    import openai
    import soundfile

    path = tmp_path / "long.flac"
    soundfile.write(path, syllables(9), SAMPLE_RATE)
    with cohere_llm(published, max_model_len=16) as llm:
        (expected,) = llm.transcribe(path, language="de", temperature=0.3, use_tqdm=False)
    assert len(expected.segments) > 1

    flags = ["--max-model-len", "16", "--dtype", "float32", "--enforce-eager"]
    options = ["--language", "German", "--temperature", "0.3", "-f", "srt"]
    capfd.readouterr()
    assert main(["transcribe", str(published), str(path), *flags, *options]) == 0
    assert capfd.readouterr().out == expected.to_srt()

    with serving(published, "--max-model-len", 16) as server:
        audio, given = server.openai.audio, {"model": "tiny", "file": path, "temperature": 0.3}
        verbose = audio.transcriptions.create(
            **given, language="de", response_format="verbose_json"
        )
        assert (verbose.text, verbose.language) == (expected.text, "german")
        with pytest.raises(openai.BadRequestError, match="does not detect the language"):
            audio.transcriptions.create(**given)
