import pytest

from tests.engines import small_llm
from tests.transcription.checkpoints import save_transcriber


@pytest.fixture(scope="session")
def transcriber(tmp_path_factory):
    return save_transcriber(tmp_path_factory.mktemp("transcriber"))


@pytest.fixture(scope="package")
def speech_llm(transcriber):
    """Random weights never end a transcript, so a short context keeps them quick."""
    with small_llm(transcriber, max_model_len=14, enable_sleep_mode=True) as llm:
        yield llm
