"""An FP8 copy of the target's LM head, for a draft head to sample from.

Quantized checkpoints keep the LM head in 16 bits, so it is most of what each draft reads. Rounding
it can change a draft, but never the output.
"""

import torch

from stepgraph.kernels.linear.weight import Fp8Weight
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.layers.linear import QuantizedWeight
from stepgraph.models.quantization.fp8 import OnlineFp8LinearMethod
from stepgraph.runtime.planning.plan import Plan

_ROWS_AT_ONCE = 8192
"""Quantizing makes float32 copies."""


def quantize_shared_lm_head(head: CausalLM, target: CausalLM, plan: Plan) -> None:
    """Only for a quantized target on our Triton kernels, and only if `head` shares its LM head."""
    method = OnlineFp8LinearMethod(input_scheme="")
    weight = head.lm_head.weight
    if plan.quantization is None or plan.platform_name != "triton":
        return
    if weight is not target.lm_head.weight or weight.shape[1] % method.input_alignment:
        return
    parts = [method.read({"weight": rows}) for rows in weight.split(_ROWS_AT_ONCE)]
    data = torch.cat([part.data for part in parts])
    scales = torch.cat([part.scales for part in parts if part.scales is not None])
    method.install(head.lm_head, QuantizedWeight(Fp8Weight(data, scales), plan.platform_name))
    head.lm_head_platform = plan.platform_name
    del parts
    torch.cuda.empty_cache()  # the memory budget counts what torch has reserved
