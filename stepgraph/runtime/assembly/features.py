"""Every feature, by its builder. This is the only file that names them all."""

from stepgraph.runtime.batch_invariance.build import BatchInvarianceBuilder
from stepgraph.runtime.builder import BuildContext, FeatureBuilder, TaskBuilder
from stepgraph.runtime.distributed.build import ParallelBuilder
from stepgraph.runtime.distributed.dual_batch import DualBatchBuilder
from stepgraph.runtime.distributed.exchange import ExchangeBuilder
from stepgraph.runtime.eplb.build import EPLBBuilder
from stepgraph.runtime.generation.build import GenerationBuilder
from stepgraph.runtime.kv_connectors.build import KVConnectorBuilder
from stepgraph.runtime.long_rope.build import LongRopeBuilder
from stepgraph.runtime.lora.build import LoRABuilder
from stepgraph.runtime.multimodal.audio.build import AudioBuilder
from stepgraph.runtime.multimodal.build import InputEmbeddingsBuilder
from stepgraph.runtime.multimodal.images.build import ImageBuilder, MRopeBuilder
from stepgraph.runtime.pooling.build import PoolingBuilder
from stepgraph.runtime.recurrent.build import RecurrentBuilder
from stepgraph.runtime.speculation.build import SpeculationBuilder
from stepgraph.runtime.weights.build import WeightsBuilder

# Builders' phases run in this order, and so do their features' hooks.
_BUILDERS: tuple[type[FeatureBuilder], ...] = (
    RecurrentBuilder,  # before a pipeline stage drops layers
    BatchInvarianceBuilder,
    SpeculationBuilder,  # before the sampler, whose stages read the drafts
    GenerationBuilder,
    PoolingBuilder,
    ParallelBuilder,
    ExchangeBuilder,
    DualBatchBuilder,
    EPLBBuilder,  # after the model and its drafter are sharded
    AudioBuilder,
    ImageBuilder,  # before the writer of input embeddings, which reads its features
    MRopeBuilder,
    InputEmbeddingsBuilder,
    LongRopeBuilder,
    LoRABuilder,
    WeightsBuilder,  # after everything that has tensors for sleep mode
    KVConnectorBuilder,  # last, so that a block is saved only after a drafter has filled its part
)


def make_builders(context: BuildContext) -> tuple[list[FeatureBuilder], TaskBuilder]:
    """Those of the enabled features, and the task's, which is among them."""
    builders = [builder(context) for builder in _BUILDERS if builder.is_enabled(context)]
    (task,) = [builder for builder in builders if isinstance(builder, TaskBuilder)]
    return builders, task
