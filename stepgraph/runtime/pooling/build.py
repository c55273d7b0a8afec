"""Wiring the task of pooling."""

from stepgraph.models.causal_lm import CausalLM
from stepgraph.outputs import EmbeddingRequestOutput
from stepgraph.runtime.builder import BuildContext, DeviceResources, TaskBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.engine.input_processor import InputContext
from stepgraph.runtime.pooling.head import PoolingHead
from stepgraph.runtime.pooling.input_processor import PoolingInputProcessor
from stepgraph.runtime.pooling.outputs import embedding_output
from stepgraph.runtime.pooling.pooler import Pooler
from stepgraph.runtime.request import Request


class PoolingBuilder(TaskBuilder):
    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return context.plan.task == "pooling"

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        assert context.plan.pooling
        self._pooling = context.plan.pooling
        if isinstance(context.model, CausalLM):
            context.model.skip_lm_head()

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        self._embedding_size = len(self._pooling.modes) * resources.buffers.hidden.shape[1]
        return [Pooler(self._pooling.modes, resources.buffers)]

    def make_head(self, resources: DeviceResources) -> PoolingHead:
        return PoolingHead(self.context.plan.platform, resources.tables.state, resources.buffers)

    def make_input_processor(self, context: InputContext) -> PoolingInputProcessor:
        return PoolingInputProcessor(context, self._pooling, self._embedding_size)

    def output_of(self, request: Request) -> EmbeddingRequestOutput:
        return embedding_output(request)
