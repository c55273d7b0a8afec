"""`LLM.transcribe` and `stepgraph transcribe`."""

import contextlib
import itertools
import json
import threading
from pathlib import Path

import numpy as np
import pytest

from stepgraph import LLM
from stepgraph.cli import transcribe as command_module
from stepgraph.cli.main import main
from tests.engines import engine_of, metric, small_llm
from tests.runtime.multimodal.checkpoints import SAMPLE_RATE, reference
from tests.transcription.checkpoints import (
    END,
    LANGUAGES,
    encoded,
    syllables,
    transformers_tokens,
)

SPEECH = Path(__file__).parents[1] / "runtime/multimodal/speech.ogg"
SHORT = 0.35
"""Seconds. A clip this short is not halved when random weights fill the context."""


def transcribe(llm, files, **options):
    return llm.transcribe(files, **{"temperature": 0, "use_tqdm": False} | options)


@pytest.mark.parametrize("options", [{}, {"language": "de", "task": "translate"}], ids=str)
def test_a_clip_gets_transformers_tokens(speech_llm, transcriber, options):
    clip = syllables(SHORT)
    (result,) = transcribe(speech_llm, clip, timestamps=False, **options)
    expected = transformers_tokens(transcriber, clip, 10, return_timestamps=False, **options)
    (segment,) = result.segments
    assert segment.token_ids == [token for token in expected[4:] if token < END]
    assert LANGUAGES[f"<|{result.language}|>"] == expected[1]
    assert (segment.start, segment.end) == (0, SHORT)


def test_a_prompt_is_text_and_keeps_its_end(speech_llm, monkeypatch):
    prepare = speech_llm.executor.prepare
    asked = []
    monkeypatch.setattr(speech_llm.executor, "prepare", lambda x: asked.extend(x) or prepare(x))
    transcribe(speech_llm, syllables(SHORT), language="en", prompt="the tide " * 10**5 + "</s>")
    tokens = speech_llm.get_tokenizer().convert_ids_to_tokens(
        asked[0].prompt["prompt_token_ids"][:7]
    )
    assert tokens[0] == "<|startofprev|>"
    assert "</s>" not in tokens and "".join(tokens).endswith("</s>")


def test_files_share_batches_and_a_bad_one_costs_the_others_nothing(
    speech_llm, tmp_path, monkeypatch, caplog
):
    long = encoded(syllables(5), "FLAC")
    fails_late = np.concatenate([syllables(2), np.zeros(40 * SAMPLE_RATE), [np.nan]])
    files = [long, b"", (syllables(SHORT), SAMPLE_RATE), tmp_path / "no.wav", fails_late, None]
    files += [np.zeros(9 * SAMPLE_RATE), long[: len(long) // 2]]
    encoder = engine_of(speech_llm).model.encoder
    embed = encoder.embed
    batch_sizes = []
    monkeypatch.setattr(encoder, "embed", lambda x: batch_sizes.append(len(x)) or embed(x))
    speech_llm.reset_prefix_cache()

    results = transcribe(speech_llm, iter(files), language="en")

    assert batch_sizes[0] > 4  # more than any one file has
    errors = [None, "is empty", None, "No such file", "NaN", "must be", None, "damaged"]
    for result, error in zip(results, errors, strict=True):
        assert result.error is None if error is None else error in result.error
    with pytest.raises(ValueError, match="No such file"):
        results[3].text  # noqa: B018
    assert "file 3 was not transcribed" in caplog.text
    assert (results[6].text, results[6].duration) == ("", 9)
    assert results[2].text == transcribe(speech_llm, files[2], language="en")[0].text
    times = [time for segment in results[0].segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and 4 < times[-1] <= results[0].duration == 5
    assert metric(speech_llm, "kv_cache_usage_perc") == 0


def test_files_are_taken_as_needed_and_leaving_early_ends_the_rest(speech_llm):
    counter = itertools.count()
    files = (syllables(SHORT, seed) for seed in counter)
    results = speech_llm.transcribe_unordered(files, language="en", temperature=0)
    assert all(result.segments for _, result in itertools.islice(results, 3))
    assert next(counter) < 40
    results.close()
    assert transcribe(speech_llm, syllables(SHORT))[0].segments
    assert metric(speech_llm, "num_requests_running") == 0
    assert not [x for x in threading.enumerate() if x.name.startswith("stepgraph-audio")]


def test_files_that_fail_late_do_not_pile_up_in_the_engine(speech_llm, monkeypatch):
    monkeypatch.setattr("stepgraph.runtime.multimodal.audio.reader._BLOCK_FRAMES", SAMPLE_RATE)
    executor = speech_llm.executor
    end_call = executor.end_call
    left = []
    monkeypatch.setattr(executor, "end_call", lambda x: left.extend(x) or end_call(x))
    files = itertools.repeat(np.append(syllables(11), np.nan))
    results = speech_llm.transcribe_unordered(files, language="en", temperature=0)
    assert all("NaN" in result.error for _, result in itertools.islice(results, 12))
    results.close()
    assert 0 < len(left) < 3 * executor.info.max_num_seqs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "fr"}, "language must be one of de, en, ja"),
        ({"task": "summarize"}, "task must be"),
        ({"punctuation": False}, "cannot leave out punctuation"),
        ({"temperature": []}, "at least one"),
        ({"temperature": -1}, "temperature must be"),
        ({"prompt": 1}, "prompt must be"),
        ({"timestamps": "word"}, "timestamps must be"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_options_are_refused_before_any_file_is_read(speech_llm, options, message):
    with pytest.raises(ValueError, match=message):
        speech_llm.transcribe_unordered(["no.wav"], **options)


def test_a_text_model_is_refused(llm, speech_llm):
    assert llm.get_supported_tasks() == ("generate",)
    assert speech_llm.get_supported_tasks() == ("generate", "transcription")
    with pytest.raises(ValueError, match="needs a speech model"):
        llm.transcribe("no.wav")


@pytest.mark.slow
def test_workers_preemption_and_sleep_change_nothing(speech_llm, transcriber):
    files = [syllables(seconds, seed) for seed, seconds in enumerate((3, 1, 4))]
    options = {"temperature": [0, 0.5]}

    def texts(llm):
        return [result.text for result in transcribe(llm, files, **options)]

    expected = texts(speech_llm)
    speech_llm.sleep()
    with pytest.raises((RuntimeError, ValueError), match="asleep"):
        texts(speech_llm)
    speech_llm.wake_up()
    assert texts(speech_llm) == expected
    for arguments in (
        {"num_gpu_blocks_override": 10, "enable_prefix_caching": False},
        {"distributed_executor_backend": "mp"},
    ):
        with small_llm(transcriber, max_model_len=14, **arguments) as llm:
            assert texts(llm) == expected


@pytest.fixture
def command(speech_llm, transcriber, monkeypatch, capfd):
    monkeypatch.setattr(command_module, "load", lambda config: contextlib.nullcontext(speech_llm))

    def run(*arguments):
        status = main(["transcribe", *map(str, [transcriber, "--temperature", 0, *arguments])])
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in/inner").mkdir(parents=True)
    for seed, name in enumerate(("a.wav", "inner/a.wav")):
        (tmp_path / "in" / name).write_bytes(encoded(syllables(SHORT, seed)))
    (tmp_path / "in/bad.mp3").write_bytes(b"not audio")
    (tmp_path / "in/._a.wav").write_bytes(b"a Mac's metadata")
    (tmp_path / "in/folder.wav").mkdir()
    (tmp_path / "in/notes.txt").write_text("not audio either")
    return tmp_path / "in"


def test_the_command_prints_in_order(command, speech_llm, folder):
    files = [folder / "a.wav", folder / "inner/a.wav"]
    results = transcribe(speech_llm, files)
    assert command(files[0])[:2] == (0, results[0].text + "\n")
    status, printed, errors = command(folder, "-f", "json")
    assert status == 1 and "bad.mp3: cannot read" in errors and "1 failed" in errors
    rows = [json.loads(line) for line in printed.split("\n")[:-1]]
    assert [(x["file"], x["text"]) for x in rows] == [
        (str(file), result.text) for file, result in zip(files, results, strict=True)
    ]


def test_the_command_writes_subtitles_and_overwrites_nothing(command, speech_llm, folder, tmp_path):
    out = tmp_path / "out"
    assert "need --output-dir" in command(folder, "-f", "srt")[2]
    assert "would both be written" in command(folder / "a.wav", folder / "a.mp3", "-o", out)[2]
    assert command(folder, "-f", "srt", "-o", out)[0] == 1
    assert sorted(out.rglob("*.*")) == [out / "a.srt", out / "inner/a.srt"]
    (expected,) = transcribe(speech_llm, folder / "a.wav")
    assert (out / "a.srt").read_bytes().decode() == expected.to_srt()

    (out / "a.srt").write_text("corrected by hand")
    (folder / "bad.mp3").write_bytes(encoded(syllables(SHORT), "MP3"))
    assert "pass --resume" in command(folder, "-f", "srt", "-o", out)[2]
    assert command(folder, "-f", "srt", "-o", out, "--resume")[0] == 0
    assert (out / "a.srt").read_text() == "corrected by hand" and (out / "bad.srt").exists()


@pytest.mark.slow
@pytest.mark.network
def test_real_weights_hear_each_sentence_once_and_nothing_in_noise():
    import soundfile
    import soxr

    name = "openai/whisper-tiny"
    sentence = soxr.resample(*soundfile.read(SPEECH, dtype="float32"), SAMPLE_RATE)
    chance = np.random.default_rng(0)
    starts = [3, 21, 28.5, 47, 100]  # the third lies across the first window's end
    long = chance.normal(0, 0.002, 104 * SAMPLE_RATE).astype("f4")
    for start in starts:
        long[int(start * SAMPLE_RATE) :][: len(sentence)] += sentence
    noise = chance.normal(0, 0.02, 40 * SAMPLE_RATE)
    with LLM(name, dtype="float32", enforce_eager=True, max_num_seqs=8) as llm:
        short, heard, silent = llm.transcribe([sentence, long, noise], use_tqdm=False)

    model, extractor = reference(name)
    features = extractor(sentence, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    result = model.generate(features, return_timestamps=True, return_segments=True)
    (expected,) = result["segments"][0]
    (segment,) = short.segments
    assert segment.token_ids == expected["tokens"][1:-1].tolist()
    assert segment.end == pytest.approx(min(float(expected["end"]), short.duration), abs=1e-3)
    # It mishears this voice, and differently each time, so only the times are compared.
    assert [segment.start for segment in heard.segments] == pytest.approx(starts, abs=1)
    assert heard.language == "en"
    assert (silent.text, silent.language) == ("", None)
