"""Which part of a checkpoint's tensors one rank holds."""

from dataclasses import dataclass, field

from torch import Tensor

from stepgraph.models.layers.linear import UNQUANTIZED_METHOD, LinearMethod
from stepgraph.models.quantization.schemes import Scheme
from stepgraph.models.sharding.layer_shard import LayerShard


@dataclass
class Shard:
    """Owns the record of how a model was sharded, by which checkpoint tensors are sliced."""

    layer_shards: dict[str, LayerShard] = field(default_factory=dict)
    """By layer name, or by the name of a tensor such as `A_log`. Any other is replicated."""
    absent: set[str] = field(default_factory=set)
    """Layers and experts that only other ranks hold."""
    scheme: Scheme | None = None
    """The checkpoint's quantization, whose linear methods slice its quantized tensors."""

    def holds(self, name: str) -> bool:
        """Whether neither `name` nor any module above it is absent."""
        while name:
            if name in self.absent:
                return False
            name = name.rpartition(".")[0]
        return True

    def take(self, name: str, tensor: Tensor) -> Tensor:
        """This rank's part of a whole tensor."""
        layer, _, suffix = name.rpartition(".")
        if name in self.layer_shards:  # a lone tensor is cut as a layer's weight is
            layer = name
            suffix = "weight"
        if layer not in self.layer_shards:
            return tensor
        try:
            return self._method_for(suffix).shard(self.layer_shards[layer], suffix, tensor)
        except ValueError as error:
            raise ValueError(f"cannot share {name} among the ranks: {error}") from None

    def _method_for(self, suffix: str) -> LinearMethod:
        if self.scheme is not None:
            for method in self.scheme.methods:
                if suffix in method.checkpoint_tensors:
                    return method
        return UNQUANTIZED_METHOD
