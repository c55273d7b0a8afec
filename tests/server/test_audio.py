"""The audio routes, through OpenAI's client."""

import concurrent.futures
import math

import httpx
import numpy as np
import pytest

from stepgraph.server.settings import MAX_BODY_BYTES
from tests.engines import small_llm
from tests.server.servers import serving, wait_until
from tests.transcription.checkpoints import encoded, save_transcriber, syllables

ROUTE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def transcriber(tmp_path_factory):
    return save_transcriber(tmp_path_factory.mktemp("transcriber"))


@pytest.fixture(scope="module")
def speech_server(transcriber):
    with serving(transcriber, "--max-model-len", 14, "--max-queued-seqs", 12) as server:
        yield server


@pytest.fixture(scope="module")
def offline(transcriber):
    with small_llm(transcriber, max_model_len=14) as llm:
        yield lambda audio, **options: llm.transcribe(audio, use_tqdm=False, **options)[0]


def refusal(server, data, status=400, **fields):
    response = server.http.post(ROUTE, files={"file": ("a.wav", data)}, data=fields)
    assert response.status_code == status, response.text
    return response.json()["error"]


def test_a_text_model_refuses_audio(server):
    assert "needs a speech model" in refusal(server, b"RIFF")["message"]


@pytest.mark.slow
def test_every_format_is_what_transcribe_gives(speech_server, offline):
    from openai.types.audio import Transcription, TranscriptionVerbose

    data = encoded(syllables(2.5), "FLAC")
    expected = offline(data, temperature=0.3)
    create = speech_server.openai.audio.transcriptions.create
    given = {"model": "tiny", "file": ("a.flac", data), "temperature": 0.3}

    plain = Transcription.model_validate(create(**given).model_dump())
    assert (plain.text, plain.usage.seconds) == (expected.text, 3)
    assert create(**given, response_format="text") == expected.text + "\n"
    assert create(**given, response_format="srt") == expected.to_srt()
    assert create(**given, response_format="vtt") == expected.to_vtt()

    verbose = create(**given, response_format="verbose_json", timestamp_granularities=["segment"])
    TranscriptionVerbose.model_validate(verbose.model_dump())
    assert verbose.language in ("english", "german", "japanese") and verbose.duration == 2.5
    assert [(x.start, x.end, x.tokens) for x in verbose.segments] == [
        (x.start, x.end, x.token_ids) for x in expected.segments
    ]
    assert "".join(x.text for x in verbose.segments).strip() == expected.text

    *deltas, done = create(**given, stream=True)
    assert len(deltas) > 1 and done.type == "transcript.text.done"
    assert "".join(x.delta for x in deltas) == done.text == expected.text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")  # the client's, of translations
def test_translation_prompts_and_the_default_temperatures(speech_server, offline):
    data = encoded(syllables(0.3))
    audio = speech_server.openai.audio
    given = {"model": "tiny", "file": ("a.wav", data), "prompt": "The tide"}
    given["response_format"] = "verbose_json"
    translated = audio.translations.create(**given)
    german = audio.transcriptions.create(**given, language="de", temperature=0)
    assert translated.language == "english" and german.language == "german"
    for reply, options in ((translated, {"task": "translate"}), (german, {"language": "de"})):
        expected = offline(data, prompt="The tide", **options)
        assert reply.text == expected.text
        # Random weights say much the same for any prompt, but not with the same probability.
        assert reply.segments[0].avg_logprob == pytest.approx(
            expected.segments[0].avg_logprob, 1e-4
        )
    assert translated.segments[0].avg_logprob != pytest.approx(german.segments[0].avg_logprob, 1e-4)


@pytest.mark.slow
def test_bad_requests_name_their_field_and_cost_others_nothing(speech_server, offline):
    good = encoded(syllables(4), "FLAC")
    a_day = encoded(np.zeros(24 * 3600 * 1000, np.int16), "FLAC", rate=1000)
    create = speech_server.openai.audio.transcriptions.create
    with concurrent.futures.ThreadPoolExecutor() as pool:
        other = pool.submit(create, model="tiny", file=("a.flac", good), temperature=0.3)
        for data, fields, param, message in [
            (b"", {}, "file", "the file is empty"),
            (b"not audio", {"stream": "true"}, "file", "as WAV, FLAC, Ogg or MP3"),
            (good[: len(good) // 2], {}, "file", "damaged"),
            (a_day, {}, "file", "the limit is 12 hours"),
            (good, {"language": "fr"}, "language", "one of de, en, ja"),
            (good, {"temperature": "hot"}, "temperature", "valid number"),
            (good, {"temperature": math.nan}, "temperature", "finite number"),
            (good, {"response_format": "xml"}, "response_format", "'srt'"),
            (good, {"response_format": "srt", "stream": "true"}, "stream", "only text"),
            (good, {"timestamp_granularities[]": "word"}, "timestamp_granularities", "words"),
            (good, {"include[]": "logprobs"}, "include", "is not a field"),
            (good, {"language": ["de", "en"]}, "language", "twice"),
            (good, {"punctuation": "false"}, "punctuation", "cannot leave out"),
        ]:
            error = refusal(speech_server, data, **fields)
            assert error["param"] == param and message in error["message"], error
        assert refusal(speech_server, good, 404, model="other")["param"] == "model"
        assert "32 MiB" in refusal(speech_server, bytes(MAX_BODY_BYTES), 413)["message"]
        assert "multipart" in speech_server.refusal(ROUTE, file="a.wav")["message"]

        # A path in the file's place is text, and never opened.
        as_text = speech_server.http.post(ROUTE, files={"file": (None, __file__)})
        assert "an uploaded file" in as_text.json()["error"]["message"]
        form = {"content-type": "multipart/form-data; boundary=x"}
        for body in (b"", b"junk", b"--x\r\nno header\r\n\r\n"):
            assert speech_server.http.post(ROUTE, content=body, headers=form).status_code == 400
        assert other.result().text == offline(good, temperature=0.3).text


@pytest.mark.slow
def test_a_client_that_leaves_frees_the_engine_and_the_queue(speech_server):
    files = {"file": ("a.wav", encoded(np.tile(syllables(10), 60)))}
    fields = {"stream": "true", "temperature": 0.3}
    with speech_server.http.stream("POST", ROUTE, files=files, data=fields) as reply:
        lines = reply.iter_lines()
        assert "transcript.text.delta" in next(lines)
        assert speech_server.http.post(ROUTE, files=files).status_code == 503
    wait_until(speech_server.is_idle)
    with pytest.raises(httpx.ReadTimeout):  # it was admitted
        speech_server.http.post(ROUTE, files=files, timeout=1)
    wait_until(speech_server.is_idle)
