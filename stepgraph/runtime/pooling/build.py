"""Wiring the task of pooling."""

from stepgraph.graphs.keys import StepKey
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.families.encoder import TextEncoder
from stepgraph.models.layers.task_head import TaskHead
from stepgraph.models.loading.generation_config import GenerationDefaults
from stepgraph.outputs import PoolingOutput, PoolingRequestOutput
from stepgraph.runtime.builder import BuildContext, DeviceResources, TaskBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.engine.input_processor import InputContext
from stepgraph.runtime.pooling.head import PoolingHead
from stepgraph.runtime.pooling.input_processor import PoolingInputProcessor
from stepgraph.runtime.pooling.label_logits import LabelLogits, label_token_ids
from stepgraph.runtime.pooling.params import ParamsResolver
from stepgraph.runtime.pooling.pooler import Pooler
from stepgraph.runtime.request import Request
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.scheduler.encoder_scheduler import EncoderScheduler
from stepgraph.runtime.text.tokenizer import Tokenizer


class PoolingBuilder(TaskBuilder):
    """Gives the model its task head, and makes the `Pooler` that runs it."""

    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return context.plan.task == "pooling"

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        assert context.plan.pooling
        pooling = context.plan.pooling
        self._pooling = pooling
        model = context.model
        hidden_size = len(model.example_hidden_state())
        self._head = TaskHead(
            pooling.token_layers, pooling.pooled_layers, hidden_size, len(pooling.modes)
        )
        model.add_task_head(self._head, pooling.unused_weights)

        if model.is_encoder:
            context.wiring.scheduler_class = EncoderScheduler
        if pooling.label_tokens:
            if not isinstance(model, CausalLM):
                raise ValueError("only a decoder can take its labels from its vocabulary")
            model.lm_head.supports_lora = False  # `LabelLogits` reads its weight directly
        elif isinstance(model, CausalLM):
            model.skip_lm_head()

        expansion = pooling.late_interaction and pooling.late_interaction.expansion
        if expansion and not expansion.is_attended:
            if not isinstance(model, TextEncoder):
                raise ValueError("query expansion that is not attended to needs an encoder")
            model.has_unattended_tokens = True

    def declare_state(
        self,
        memory: SlotMemory,
        tables: SequenceTables,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
    ) -> None:
        self._label_ids = []
        if tokens := self._pooling.label_tokens:
            vocab_size = self.context.plan.limits.vocab_size
            self._label_ids = label_token_ids(tokens, tokenizer, vocab_size)

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        label_logits = None
        if tokens := self._pooling.label_tokens:
            label_logits = LabelLogits(
                self.context.causal_lm, self._label_ids, tokens.is_difference
            )
        self._pooler = Pooler(self._pooling, self._head, label_logits, resources.buffers)
        return [self._pooler]

    def dummy_run(self, largest: StepKey) -> None:
        self._pooler.dummy_run()

    def make_head(self, resources: DeviceResources) -> PoolingHead:
        return PoolingHead(self.context.plan.platform, resources.tables.state, resources.buffers)

    def make_input_processor(self, context: InputContext) -> PoolingInputProcessor:
        model = self.context.model
        resolver = ParamsResolver(self._pooling, self._head.token_size, self._head.pooled_size)
        has_token_types = isinstance(model, TextEncoder) and model.num_token_types > 1
        return PoolingInputProcessor(context, self._pooling, resolver, has_token_types)

    def output_of(self, request: Request) -> PoolingRequestOutput:
        assert request.pooled is not None
        return PoolingRequestOutput(
            request.id,
            PoolingOutput(request.pooled),
            request.prompt_token_ids.tolist(),
            request.num_cached_tokens,
            request.finished,
            request.metrics,
        )
