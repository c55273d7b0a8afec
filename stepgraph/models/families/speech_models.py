"""The families that `transcribe` can use."""

from stepgraph.models.families.cohere_asr.speech import CohereAsrSpeech
from stepgraph.models.families.whisper.speech import WhisperSpeech
from stepgraph.models.speech import SpeechModel

SPEECH_MODELS: dict[str, type[SpeechModel]] = {
    "whisper": WhisperSpeech,
    "cohere_asr": CohereAsrSpeech,
}
"""By config.json's `model_type`."""
