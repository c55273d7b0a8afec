"""Wiring audio prompts."""

from stepgraph.models.families.whisper.init_tokens import start_token
from stepgraph.models.families.whisper.model import Whisper
from stepgraph.models.families.whisper.spectrogram import check_feature_extractor
from stepgraph.models.loading.generation_config import read_generation_config
from stepgraph.runtime.builder import BuildContext, DeviceResources, FeatureBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.multimodal.audio.encoder import MAX_CLIPS_PER_BATCH, Audio
from stepgraph.runtime.multimodal.audio.input import AudioInput
from stepgraph.runtime.multimodal.encoder_memory import profile_encoder


class AudioBuilder(FeatureBuilder):
    """Whisper's encoder is a second compiled program."""

    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return isinstance(context.model, Whisper)

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        assert isinstance(context.model, Whisper)
        self._model = context.model

    def compile(self, resources: DeviceResources) -> None:
        encoder = self._model.encoder
        self._encoder = resources.compiler.compile(
            encoder,
            dump_folder="encoder",
            hidden=resources.buffers.hidden[:1],
            max_tokens=MAX_CLIPS_PER_BATCH * encoder.num_frames,
        )

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        audio_input = self.make_request_checks()
        audio = Audio(self._model, self._encoder.forward, resources.buffers)
        profile_encoder(audio.dummy_run, resources.budget)
        return [*audio_input, audio]

    def make_request_checks(self) -> list[Feature]:
        context = self.context
        model_config = context.plan.model_config
        num_samples = self._model.encoder.num_samples
        check_feature_extractor(context.checkpoint, model_config.num_mel_bins, num_samples)
        generation = read_generation_config(
            context.checkpoint, model_config, context.config.generation_config
        )
        audio_input = AudioInput(start_token(generation, model_config), num_samples)
        context.wiring.modality = audio_input
        return [audio_input]
