"""What a file's clips become, when the test plays the model."""

import math
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

from stepgraph.transcription.cutting import Clip
from stepgraph.transcription.decoding import ClipDecoder
from stepgraph.transcription.options import check_options
from stepgraph.transcription.outputs import Segment, Transcription
from stepgraph.transcription.recording import Recording
from tests.transcription.checkpoints import END, FIRST_TIMESTAMP, LANGUAGES, syllables

RATE = 16000


@pytest.fixture
def play(speech_llm):
    """Runs a recording of `num_clips` on `answers`. Returns its result, and its requests."""
    executor = speech_llm.executor
    tokenizer = executor.tokenizer()

    def transcript(parts, logprob=-0.2, finish_reason="stop"):
        token_ids = []
        for part in parts:
            if isinstance(part, str):
                token_ids += tokenizer.encode_as_text([part])[0]
            else:
                token_ids.append(FIRST_TIMESTAMP + round(part * 50))
        token_ids += [END] * (finish_reason == "stop")
        return {
            "token_ids": token_ids,
            "cumulative_logprob": logprob * len(token_ids),
            "finish_reason": finish_reason,
        }

    def detection(language, no_speech_prob):
        logprobs = SimpleNamespace(logprobs=np.array([[0, math.log(no_speech_prob)]]))
        token_ids = [LANGUAGES[f"<|{language}|>"]]
        return {"token_ids": token_ids, "logprobs": logprobs, "finish_reason": "length"}

    def run(*answers, num_clips=1, newest_first=False, samples=None, **options):
        checked = check_options(executor.info, speech_llm._config, tokenizer, **options)
        recording = Recording(ClipDecoder(checked, tokenizer))
        if samples is None:
            samples = syllables(2)
            samples[RATE // 2 : RATE * 2 // 3] = 0  # a pause begins at 0.5 s
        clips = [Clip(samples, 2 * RATE * index, RATE) for index in range(num_clips)]
        waiting = [request for clip in clips for request in recording.add_clip(clip)]
        asked = []
        for answer in answers:
            request = waiting.pop(-1 if newest_first else 0)
            asked.append(request.raw)
            is_detection = request.raw.params.max_tokens == 1
            completion = SimpleNamespace(**(detection if is_detection else transcript)(*answer))
            waiting += recording.add_output(request, SimpleNamespace(outputs=[completion]))
        assert not waiting and not recording.num_unfinished_clips
        return recording.transcription(), asked

    return run


def timed(result):
    return [(segment.start, segment.end, segment.text) for segment in result.segments]


def seconds_of(raw):
    return len(raw.prompt["multi_modal_data"]["audio"]) / RATE


def test_clips_that_finish_out_of_order_are_joined_in_order(play):
    later = ([0.2, " out", 1.0],)
    earlier = ([0, " The", 0.5, 0.6, " tide", 2],)
    result, _ = play(later, earlier, num_clips=2, newest_first=True, language="English")
    assert timed(result) == [(0, 0.5, "The"), (0.6, 2, "tide"), (2.2, 3, "out")]
    assert (result.text, result.language, result.duration) == ("The tide out", "en", 4)


@pytest.mark.parametrize(("ending", "reason"), [([], "stop"), ([" ti"], "length")])
def test_an_unfinished_segment_is_decoded_again_from_its_start(play, ending, reason):
    first = ([0, " The", 0.5, 0.5, *ending], -0.2, reason)
    result, asked = play(first, ([0, " tide", 2],), language="en")
    assert timed(result) == [(0, 0.5, "The"), (0.5, 2, "tide")]
    assert list(map(seconds_of, asked)) == [2, 1.5]


def test_a_timestamp_inside_a_word_is_no_place_to_cut(play):
    answers = ([0, " The ti", 1.2, 1.2],), ([0, " The", 0.5],), ([0, " tide", 1],)
    result, asked = play(*answers, language="en")
    assert result.text == "The tide"
    assert seconds_of(asked[1]) == pytest.approx(2 / 3, abs=0.02)


def test_a_clip_that_stops_at_its_very_start_loses_no_words(play):
    answers = ([0, " Oh", 0.1, 0.1],), ([0, " Oh the", 0.5],), ([0, " tide", 1],)
    result, _ = play(*answers, language="en")
    assert result.text == "Oh the tide"


def test_words_timed_after_the_audio_are_still_shown(play):
    samples = syllables(1)
    result, _ = play(([0, " The", 1.1, 1.1, " tide", 1.5],), samples=samples, language="en")
    assert timed(result) == [(0, 1, "The tide")]


def test_a_script_of_three_bytes_a_character_is_no_repetition(play):
    text = (
        "आज सुबह हम लोग बाज़ार गए थे और वहाँ से हमने ताज़ी सब्ज़ियाँ और कुछ फल खरीदे। उसके बाद हम नदी के "
        "किनारे बैठकर बहुत देर तक बातें करते रहे। मेरे भाई ने बताया कि अगले महीने उसकी नई नौकरी शुरू होने "
        "वाली है और उसे दूसरे शहर में जाकर रहना पड़ेगा। माँ यह सुनकर थोड़ी उदास हो गईं लेकिन पिताजी ने कहा "
        "कि बच्चों को आगे बढ़ने देना चाहिए। शाम को घर लौटकर हम सबने साथ मिलकर खाना बनाया और पुरानी "
        "तस्वीरें देखीं।"
    )
    assert len(text.encode()) / len(zlib.compress(text.encode())) > 2.4
    answers = ([0, text], -0.2, "length"), ([0, text, 0.5],), ([0, " tide", 1],)
    result, asked = play(*answers, language="en")
    assert result.text == text + " tide"
    assert [raw.params.temperature for raw in asked] == [0, 0, 0]


def test_a_clip_with_more_words_than_fit_is_halved(play):
    answers = (["The ti"], -0.2, "length"), (["The"],), (["tide"],)
    result, asked = play(*answers, language="en", timestamps=False)
    assert result.text == "The tide"
    assert seconds_of(asked[1]) + seconds_of(asked[2]) == 2


def test_a_doubtful_clip_is_retried_and_the_best_attempt_is_kept(play):
    looping = ([0, " the tide" * 30], -0.1, "length")
    answers = looping, ("en", 0.1), ([0, " better", 2], -1.2), ([0, " worse", 2], -1.5)
    result, asked = play(*answers, language="en", temperature=[0, 0.5, 1])
    assert [raw.params.temperature for raw in asked] == [0, 0, 0.5, 1]
    (segment,) = result.segments
    assert (segment.text, segment.temperature) == ("better", 0.5)
    assert segment.no_speech_prob == pytest.approx(0.1)


def test_the_language_is_that_of_the_first_clip_with_speech(play):
    music = ("de", 0.9), ([0, " Danke", 2], -1.6)
    answers = music[0], music[1], ("ja", 0.01), ([0, "a", 2],), ([0, "b", 2],)
    result, asked = play(*answers, num_clips=3)
    assert (result.language, result.text) == ("ja", "ab")
    assert [raw.prompt["prompt_token_ids"][1] for raw in asked[3:]] == [LANGUAGES["<|ja|>"]] * 2
    assert play(*music)[0].language is None


def test_subtitles_keep_their_form_whatever_the_text():
    details = {"token_ids": [], "clip_start": 0, "temperature": 0, "avg_logprob": 0}
    details |= {"compression_ratio": 1, "no_speech_prob": None}
    segments = [
        Segment(0, 59.9996, "a --> <b>\n\n& c", **details),
        Segment(3661.25, 36000, "né", **details),
    ]
    result = Transcription(segments, "en", 36000)
    assert result.to_srt() == (
        "1\n00:00:00,000 --> 00:01:00,000\na -> <b> & c\n\n2\n01:01:01,250 --> 10:00:00,000\nné\n\n"
    )
    assert result.to_vtt() == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\na --&gt; &lt;b&gt; &amp; c\n\n"
        "01:01:01.250 --> 10:00:00.000\nné\n\n"
    )
