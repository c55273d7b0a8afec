"""The mixture-of-experts layer that all sparse models share."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.layers.basic import activation_name
from stepgraph.models.layers.linear import Linear, Matrix, WeightPart, beside, spans

MAX_EXPERTS = 1024
MAX_TOP_K = 32


class Router(Linear):
    """Gives each expert a logit. It stays unquantized: a small error here changes the choice.

    With `float32`, the logits are not rounded to the model's type.
    """

    e_score_correction_bias: Tensor | None
    adaptable = False

    def __init__(
        self, size: int, experts: int, corrected: bool = False, float32: bool = False
    ) -> None:
        super().__init__(size, experts, packable=False)
        self.float32 = float32
        bias = torch.empty(experts, dtype=torch.float32, device="meta") if corrected else None
        self.register_buffer("e_score_correction_bias", bias)

    def logits(self, x: Tensor, batch: Batch) -> Tensor:
        if self.float32:
            return torch.ops.stepgraph.router_logits(x, self.weight, batch.platform)
        return self(x)


class _ExpertMatrices(Matrix):
    def __init__(self, experts: int, inputs: int, parts: Mapping[str, int]) -> None:
        super().__init__(experts, sum(parts.values()), inputs)
        self.parts, self.first = dict(parts), 0

    def pieces(self, path: str) -> Iterator[WeightPart]:
        for expert in range(self.shape[0]):
            for name, lines in spans(self.parts):
                yield WeightPart(beside(path, f"{self.first + expert}.{name}"), lines, (expert,))

    def tensors(self) -> tuple[Tensor | None, ...]:
        return (self.weight, None, None, None) if self.packed is None else self.packed.tensors()


class Experts(nn.Module):
    """Gated MLPs, which a checkpoint names `0.gate_proj`, `0.up_proj`, `0.down_proj` and so on."""

    def __init__(
        self, experts: int, size: int, inner: int, routing: Routing, activation: str = "silu"
    ) -> None:
        super().__init__()
        _check(experts, routing)
        self.routing, self.activation = tuple(routing), activation_name(activation)
        self.top_k, self.count = routing.top_k, experts
        self.all_reduce_ranks: list[int] = []
        self.replicas: list[int] = []
        self.gate_up_proj = _ExpertMatrices(experts, size, {"gate_proj": inner, "up_proj": inner})
        self.down_proj = _ExpertMatrices(experts, inner, {"down_proj": size})

    def forward(self, x: Tensor, router: Router, batch: Batch) -> Tensor:
        choice = (
            router.logits(x, batch),
            router.e_score_correction_bias,
            batch.owners,
            *self.routing,
        )
        weights = *self.gate_up_proj.tensors(), *self.down_proj.tensors()
        own = self.activation, batch.platform, self.down_proj.first, self.replicas
        y = torch.ops.stepgraph.mix_experts(x, *choice, *weights, *own, 1.0, None, None)
        return (
            torch.ops.stepgraph.all_reduce(y, self.all_reduce_ranks) if self.all_reduce_ranks else y
        )

    def keep(self, first: int, count: int, replicas: list[int]) -> None:
        """Hold only these experts, and run them for the tokens of all `replicas`."""
        self.replicas = replicas
        for matrices in (self.gate_up_proj, self.down_proj):
            matrices.first = first
            matrices.resize(count, *matrices.shape[1:])


def unstacked(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Some checkpoints hold all experts of a layer in one tensor."""
    if tensor.ndim != 3 or not name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
        yield name, tensor
        return
    parts = ["gate_proj", "up_proj"] if name.endswith("gate_up_proj") else ["down_proj"]
    for expert, matrix in enumerate(tensor):
        for part, lines in zip(parts, matrix.tensor_split(len(parts)), strict=True):
            yield beside(name, f"{expert}.{part}.weight"), lines


def _check(experts: int, routing: Routing) -> None:
    if experts > MAX_EXPERTS:
        raise ValueError(f"{experts} experts a layer are above the limit of {MAX_EXPERTS}")
    if routing.scoring not in ("softmax", "sigmoid"):
        raise ValueError(
            f"routing by {routing.scoring!r} is not supported; known: softmax, sigmoid"
        )
    size, rest = divmod(experts, checks.integer("the number of expert groups", routing.groups, 1))
    if rest or size < routing.group_leaders or not 1 <= routing.top_groups <= routing.groups:
        raise ValueError(
            f"{experts} experts cannot form {routing.groups} groups to keep {routing.top_groups} of"
        )
    if not 1 <= routing.top_k <= (most := min(size * routing.top_groups, MAX_TOP_K)):
        raise ValueError(f"a token can go to 1 to {most} experts, not {routing.top_k}")
