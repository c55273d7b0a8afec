"""Dual-batch overlap (DBO): one half of a step computes while the other's tokens are exchanged.

The halves take turns on the step's stream, and their exchanges run in the same turns on a second:

    step's stream   attention 1  attention 2  experts 1   experts 2  attention 1 ...
    second stream                dispatch 1   dispatch 2  combine 1  combine 2   ...

So every rank issues its collectives in one order, and the halves share kernels' scratch memory.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepgraph.compile.program import Program
from stepgraph.config import CompilationMode
from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.attention.backends import DEFAULT_BACKEND
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.moe.expert_parallel import ExpertExchange
from stepgraph.kernels.moe.ops import MOE_COMPUTE, ComputeCall, compute_half
from stepgraph.kernels.op_arguments import unpack
from stepgraph.kernels.staged import Staged, interleave
from stepgraph.models.backbone import is_built_in
from stepgraph.models.layers.input_embeddings import InputEmbeddings
from stepgraph.models.layers.long_rope import find_long_rope
from stepgraph.runtime.builder import BuildContext, DeviceResources, ExplainSections, FeatureBuilder
from stepgraph.runtime.distributed.half_batches import HalfBatches
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.runner.variants import ModelVariant


class DualBatchForward:
    """Owns the forward of a split step.

    Without `halves`, only each MoE layer's experts run in halves, which hides half as much.
    """

    def __init__(
        self, variants: Sequence[ModelVariant], exchange: ExpertExchange, halves: HalfBatches | None
    ) -> None:
        self._variants = variants
        self._exchange = exchange
        self._halves = halves

    def __call__(self, key: StepKey, tokens: Tensor, batch: Batch) -> Tensor:
        forward = self._variants[key.variant].compiled.forward
        # LoRA's variant finds a token's adapter by its index in the step.
        if self._halves is None or key.variant:
            with self._exchange.splitting_layers():
                return forward(tokens, batch)

        assert isinstance(forward, Program)
        forwards = [
            forward.run_in_stages(*inputs, MOE_COMPUTE, partial(_compute_half, half))
            for half, inputs in enumerate(self._halves.prepare(batch))
        ]
        # With PDL, the second half's attention could read the cache before the first has written
        # it. A kernel without PDL waits for all before it.
        wait_for_kernels = tokens.new_empty(1).zero_
        return torch.cat(interleave(forwards, after_turn=wait_for_kernels))


def _compute_half(half: int, *arguments: Any) -> Staged:
    return compute_half(unpack(ComputeCall, arguments), half)


class DualBatchBuilder(FeatureBuilder):
    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return context.config.enable_dbo

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        exchange = context.wiring.expert_exchange
        assert exchange is not None, "the config refuses DBO unless replicas share experts"
        self._exchange = exchange
        if context.plan.device.type == "cuda":
            context.wiring.step_buffer_bytes["DBO's second stream"] = _side_stream_bytes(exchange)

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        plan = self.context.plan
        wiring = self.context.wiring
        halves = None
        if not _obstacle_to_two_forwards(self.context):
            state = resources.tables.state
            halves = HalfBatches(plan.platform, state, plan.limits, resources.cache.num_kv_heads)
        wiring.split_forward = DualBatchForward(wiring.variants, self._exchange, halves)
        return []

    def explain(self) -> ExplainSections:
        config = self.context.config
        extent = "the whole forward"
        if obstacle := _obstacle_to_two_forwards(self.context):
            extent = f"only the experts ({obstacle})"
        elif config.enable_lora:
            extent += " (with adapters, only the experts)"
        lines: list[tuple[str, ...]] = [
            ("decode steps split from", f"{config.dbo_decode_token_threshold} tokens"),
            ("other steps split from", f"{config.dbo_prefill_token_threshold} tokens"),
            ("the halves run", extent),
        ]
        return {"Dual-batch overlap": lines}


def _obstacle_to_two_forwards(context: BuildContext) -> str | None:
    """Why the model cannot run on each half as on a step of its own, if it cannot."""
    plan = context.plan
    model = context.model
    has_embeddings = any(isinstance(module, InputEmbeddings) for module in model.modules())
    if plan.compile.mode is not CompilationMode.PIECEWISE:
        return "only in compilation mode 3 can a forward pause"
    if not is_built_in(plan.model_class):
        return "a user's model may mix or record a step's tokens"
    if context.wiring.has_recurrent_state:
        return "recurrent state is planned for the whole step"
    if plan.attention_backend is not DEFAULT_BACKEND:
        return f"{plan.attention_backend.display_name} plans the whole step"
    if plan.limits.num_pipeline_stages > 1:
        return "a pipeline's stages pass the whole step on"
    if has_embeddings or context.wiring.input_builders or find_long_rope(model):
        return "input embeddings, M-RoPE and LongRoPE go by a token's index in the step"
    return None


def _side_stream_bytes(exchange: ExpertExchange) -> int:
    """The allocator keeps a stream's memory apart: once for graphs, and once for other steps."""
    # On one host it holds only the sums. Across hosts, the messages and their copies join them.
    num_tensors = 1 if exchange.num_hosts == 1 else 4 * exchange.num_hosts
    return 2 * num_tensors * exchange.limits.max_tokens * exchange.limits.row_bytes
