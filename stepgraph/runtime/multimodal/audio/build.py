"""Wiring audio prompts."""

from stepgraph.models.loading.feature_extractor import check_feature_extractor
from stepgraph.models.loading.generation_config import read_generation_config
from stepgraph.models.speech_seq2seq import SpeechSeq2Seq
from stepgraph.runtime.builder import BuildContext, DeviceResources, FeatureBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.multimodal.audio.encoder import AudioEncoder
from stepgraph.runtime.multimodal.audio.input import AudioInput
from stepgraph.runtime.multimodal.encoder_memory import profile_encoder


class AudioBuilder(FeatureBuilder):
    """A speech model's encoder is a second compiled program."""

    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return isinstance(context.model, SpeechSeq2Seq)

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        assert isinstance(context.model, SpeechSeq2Seq)
        self._model = context.model

    def compile(self, resources: DeviceResources) -> None:
        encoder = self._model.encoder
        self._compiled = resources.compiler.compile(
            encoder,
            dump_folder="encoder",
            hidden=resources.buffers.hidden.new_empty((1, encoder.input_size)),
            max_tokens=encoder.full_clips_per_batch * encoder.max_frames,
        )

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        request_checks = self.make_request_checks()
        encoder = AudioEncoder(self._model, self._compiled.forward, resources.buffers)
        profile_encoder(encoder.dummy_run, resources.budget)
        return [*request_checks, encoder]

    def make_request_checks(self) -> list[Feature]:
        context = self.context
        model_config = context.plan.model_config
        check_feature_extractor(context.checkpoint, self._model.encoder.extractor_settings)
        generation = read_generation_config(
            context.checkpoint, model_config, context.config.generation_config
        )
        audio_input = AudioInput(self._model, self._model.start_token(generation, model_config))
        context.wiring.modality = audio_input
        return [audio_input]
