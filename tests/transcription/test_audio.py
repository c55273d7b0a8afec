"""Reading, cutting and silence, none of which needs a model."""

import io
import tracemalloc

import numpy as np
import pytest

from stepgraph.runtime.multimodal.audio import mp3, reader
from stepgraph.runtime.multimodal.audio.reader import AudioReader
from stepgraph.transcription.cutting import Clip, cut_into_clips
from stepgraph.transcription.silence import without_leading_silence
from tests.transcription.checkpoints import encoded, syllables

RATE = 16000
WINDOW = 30 * RATE


def read(audio):
    return np.concatenate(list(AudioReader(audio, RATE).blocks()))


def noise(seconds, level, seed=0):
    return np.random.default_rng(seed).normal(0, level, round(seconds * RATE)).astype("f4")


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3"])
def test_blocks_join_to_what_the_libraries_give_at_once(format, monkeypatch):
    import soundfile
    import soxr

    monkeypatch.setattr(reader, "_BLOCK_FRAMES", 10_000)
    channels = np.stack([syllables(2, seed, 44100) for seed in range(2)], 1)
    data = encoded(channels, format, 44100)
    whole, _ = soundfile.read(io.BytesIO(data), dtype="float32")
    np.testing.assert_allclose(read(data), soxr.resample(whole.mean(1), 44100, RATE), atol=1e-5)


def with_hole(data):
    middle = len(data) // 2
    return data[:middle] + bytes(3000) + data[middle + 3000 :]


@pytest.mark.parametrize(
    ("format", "damage", "message"),
    [
        ("WAV", lambda data: b"", "the file is empty"),
        ("WAV", lambda data: data[:44], "the audio is empty"),
        ("WAV", lambda data: data[20:], "as WAV, FLAC, Ogg or MP3"),
        ("FLAC", lambda data: data[: len(data) // 2], "damaged"),
        ("OGG", with_hole, r"damaged: only \d+\.\d of its 8.0 s"),
        ("MP3", with_hole, "damaged"),
        ("MP3", lambda data: data + data, "past 8.0 s.*several files joined"),
        ("MP3", lambda data: data + ID3_TAG + data, "past 8.0 s.*several files joined"),
        ("OGG", lambda data: data + data, "past 8.0 s.*several files joined"),
    ],
)
def test_no_part_of_a_file_is_skipped_in_silence(format, damage, message):
    with pytest.raises(ValueError, match=message):
        read(damage(encoded(noise(8, 0.1), format)))


PICTURE = np.random.default_rng(0).bytes(2**14)
ID3_TAG = b"ID3\3\0\0\0\1\0\0" + PICTURE


def with_length(wav, num_bytes):
    sizes = [size.to_bytes(4, "little") for size in (36 + num_bytes, num_bytes)]
    return wav[:4] + sizes[0] + wav[8:40] + sizes[1] + wav[44:]


@pytest.mark.parametrize(
    ("format", "change"),
    [
        pytest.param("WAV", lambda x: with_length(x, 0), id="no length"),
        pytest.param("WAV", lambda x: with_length(x, 1000), id="stale length"),
        pytest.param("WAV", lambda x: x + b"id3 \x0a\x40\0\0" + ID3_TAG, id="chunk after"),
        pytest.param("WAV", lambda x: x + ID3_TAG, id="tag after WAV"),
        pytest.param("FLAC", lambda x: x + b"TAG" + bytes(125), id="tag after FLAC"),
        pytest.param("OGG", lambda x: x + bytes(20_000), id="padding after"),
        pytest.param("MP3", lambda x: x + ID3_TAG, id="tag after MP3"),
        pytest.param("MP3", lambda x: ID3_TAG + bytes(500) + x, id="padding before"),
    ],
)
def test_tags_padding_and_stale_headers_change_no_sample(format, change, tmp_path):
    data = encoded(noise(2, 0.1), format)
    (tmp_path / "audio").write_bytes(change(data))
    assert np.array_equal(read(tmp_path / "audio"), read(data))


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize("is_cut_inside_frames", [False, True])
def test_an_mp3_that_does_not_state_its_length_is_read_to_its_end(rate, is_cut_inside_frames):
    loud_then_faint = np.append(noise(rate / RATE, 0.3), syllables(3, rate=rate) / 100)
    data = encoded(loud_then_faint, "MP3", rate, bitrate_mode="VARIABLE", compression_level=0.1)
    after_xing_header = 1 + mp3.find_frames(data[1:])
    margin = 9 * is_cut_inside_frames
    audio = AudioReader(data[after_xing_header + margin : len(data) - margin], RATE)
    samples = np.concatenate(list(audio.blocks(max_seconds=4.3)))
    assert len(samples) / RATE == pytest.approx(4.05, abs=0.15)


def test_a_files_name_does_not_decide_its_format(tmp_path):
    (tmp_path / "a.raw").write_bytes(encoded(syllables(1)))
    assert len(read(tmp_path / "a.raw")) == RATE


def test_memory_does_not_grow_with_a_files_length(tmp_path):
    path = tmp_path / "long.wav"
    path.write_bytes(encoded(np.tile(syllables(10), 120)))  # 77 MB as floats
    tracemalloc.start()
    try:
        clips = cut_into_clips(AudioReader(path, RATE).blocks(), RATE, WINDOW)
        assert sum(clip.seconds for clip in clips) == pytest.approx(1200)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 25e6


@pytest.mark.parametrize("seconds", [0.001, 30, 30.001, 34.9, 35, 61, 100])
def test_clips_cover_the_audio_whatever_its_blocks(seconds):
    samples = noise(seconds, 0.1)
    clips = list(cut_into_clips([samples], RATE, WINDOW))
    in_blocks = cut_into_clips(np.array_split(samples, 13), RATE, WINDOW)
    assert [clip.first_sample for clip in in_blocks] == [clip.first_sample for clip in clips]
    assert np.array_equal(np.concatenate([clip.samples for clip in clips]), samples)
    assert all(clip.samples[0] == samples[clip.first_sample] for clip in clips)
    assert (len(clips) == 1) == (seconds <= 30)
    assert all(min(seconds, 5) <= clip.seconds <= 30 for clip in clips)


def test_a_cut_prefers_a_pause_to_a_shorter_gap_that_is_quieter():
    samples = noise(70, 0.1)
    for start, end, gain in ((24, 24.5, 0.03), (28, 28.06, 0), (50, 50.08, 0.1)):
        samples[round(start * RATE) : round(end * RATE)] *= gain
    _, second, third = cut_into_clips([samples], RATE, WINDOW)
    assert 24.1 < second.start < 24.5
    assert 50.02 < third.start < 50.06  # with no pause, a gap will do


def first_cut(*pauses):
    """Of a minute of sound, with each pause as its start, end and gain."""
    samples = noise(60, 0.1)
    for start, end, gain in pauses:
        samples[round(start * RATE) : round(end * RATE)] *= gain
    return next(cut_into_clips([samples], RATE, WINDOW)).seconds


def test_a_cut_prefers_the_longer_pause_though_it_has_more_noise():
    assert 22 < first_cut((22, 23, 0.04), (27, 27.55, 0.03)) < 23


def test_the_earlier_clip_gets_most_of_a_pause_and_none_of_a_soft_onset():
    assert 26.3 < first_cut((26, 26.4, 0.03)) < 26.37
    assert 26.3 < first_cut((26, 26.4, 0.03), (26.4, 26.5, 0.08)) < 26.37
    assert first_cut((29.7, 31, 0.03)) <= 30


def test_a_cut_comes_early_only_to_keep_a_sentence_whole():
    early_stop, early_comma = (17, 17.8, 0.03), (17, 17.4, 0.03)
    late_stop, late_comma = (26, 26.6, 0.03), (26, 26.3, 0.03)
    assert 17 < first_cut(early_stop) < 17.8
    assert 17 < first_cut(early_stop, late_comma) < 17.8
    assert 26 < first_cut(early_stop, late_stop) < 26.6
    assert 26 < first_cut(early_comma, late_comma) < 26.3


def test_steady_sounds_are_silence_and_faint_speech_is_not():
    def start_of(samples):
        clip = without_leading_silence(Clip(samples.astype("f4"), 0, RATE))
        return clip and clip.start

    tone = np.sin(np.arange(WINDOW) * 2 * np.pi * 440 / RATE)
    for steady in (np.zeros(WINDOW), np.zeros(100), np.ones(WINDOW), tone, noise(30, 0.1)):
        assert start_of(steady) is None
    assert start_of(syllables(5) / 300) == start_of(syllables(0.3)) == 0
    late = np.concatenate([np.zeros(10 * RATE), syllables(5)])
    assert 9.4 < start_of(late) < 9.9
    assert 9.4 < start_of(late + noise(15, 0.3)) < 9.9  # the noise is louder
