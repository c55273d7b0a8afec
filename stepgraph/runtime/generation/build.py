"""Wiring the task of generating."""

from stepgraph.models.loading.generation_config import GenerationDefaults
from stepgraph.outputs import RequestOutput
from stepgraph.runtime.builder import BuildContext, DeviceResources, TaskBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.engine.input_processor import InputContext
from stepgraph.runtime.generation.head import GenerationHead
from stepgraph.runtime.generation.input_processor import GenerationInputProcessor
from stepgraph.runtime.generation.outputs import request_output
from stepgraph.runtime.request import Request
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.sampling.build import build_sampler
from stepgraph.runtime.sampling.prompt_logprobs import PromptLogprobs, PromptLogprobsCheck
from stepgraph.runtime.text.tokenizer import Tokenizer


class GenerationBuilder(TaskBuilder):
    """Owns the sampler while the engine is built."""

    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return context.plan.task == "generate"

    def declare_state(
        self,
        memory: SlotMemory,
        tables: SequenceTables,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
    ) -> None:
        self._tokenizer = tokenizer
        self._sampler, self._logprobs = build_sampler(
            self.context, memory, tables, tokenizer, defaults
        )

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        config = self.context.config
        self._logprobs.set_step_buffers(resources.buffers)
        prompt_logprobs = PromptLogprobs(
            self.context.plan.platform,
            self.context.wiring.variants,
            resources.buffers,
            resources.tables.state.tokens,
            normalize=config.logprobs_mode.endswith("logprobs"),
        )
        return [self._sampler, *self.make_request_checks(), prompt_logprobs]

    def make_request_checks(self) -> list[Feature]:
        max_logprobs = self.context.config.max_logprobs
        vocab_size = self.context.plan.limits.vocab_size
        return [*self._sampler.stages, PromptLogprobsCheck(max_logprobs, vocab_size)]

    def make_head(self, resources: DeviceResources) -> GenerationHead:
        return GenerationHead(
            self.context.wiring.variants,
            self._sampler,
            self.context.plan.platform,
            resources.tables.state,
            resources.buffers,
        )

    def make_input_processor(self, context: InputContext) -> GenerationInputProcessor:
        return GenerationInputProcessor(context)

    def output_of(self, request: Request) -> RequestOutput:
        return request_output(request, self._tokenizer)
