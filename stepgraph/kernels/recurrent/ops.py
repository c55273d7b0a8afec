"""The recurrent operations of a traced model. `calls.py` names their arguments."""

from torch import Tensor

from stepgraph.kernels.op_arguments import define_named_op
from stepgraph.kernels.platforms import find_platform
from stepgraph.kernels.recurrent.calls import (
    ConvCall,
    GatedNormCall,
    LinearAttentionCall,
    SelectiveScanCall,
)

CAUSAL_CONV = "stepgraph::causal_conv"
LINEAR_ATTENTION = "stepgraph::linear_attention"
SELECTIVE_SCAN = "stepgraph::selective_scan"
GATED_RMS_NORM = "stepgraph::gated_rms_norm"
RECURRENT_OPS = (CAUSAL_CONV, LINEAR_ATTENTION, SELECTIVE_SCAN)
"""Those that have a state."""

_CONV_STATE = ("conv_ring",)
_SCAN_STATE = ("state_checkpoints", "state_ring", "state_ring_floats")


def _run_conv(call: ConvCall) -> Tensor:
    return find_platform(call.platform).causal_conv(_with_dense_rows(call.x), call.conv, call.work)


def _run_linear_attention(call: LinearAttentionCall) -> Tensor:
    return find_platform(call.platform).linear_attention(
        _with_dense_rows(call.x),
        _with_dense_rows(call.dt),
        None if call.beta is None else _with_dense_rows(call.beta),
        call.conv,
        call.params,
        call.state,
        call.work,
    )


def _run_selective_scan(call: SelectiveScanCall) -> Tensor:
    return find_platform(call.platform).selective_scan(
        _with_dense_rows(call.x),
        _with_dense_rows(call.dt),
        _with_dense_rows(call.B),
        _with_dense_rows(call.C),
        call.params,
        call.state,
        call.work,
    )


def _run_gated_norm(call: GatedNormCall) -> Tensor:
    return find_platform(call.platform).gated_rms_norm(
        call.x.contiguous(), _with_dense_rows(call.gate), call.norm
    )


def _with_dense_rows(x: Tensor) -> Tensor:
    """The kernels take any stride for tokens, but not for channels."""
    return x if x.stride(1) == 1 else x.contiguous()


def _like_input(call: ConvCall | SelectiveScanCall | GatedNormCall) -> Tensor:
    return call.x.new_empty(call.x.shape)


def _like_values(call: LinearAttentionCall) -> Tensor:
    _, num_heads, value_dim, _ = call.state.checkpoints.shape
    return call.x.new_empty((call.x.shape[0], num_heads * value_dim))


define_named_op(CAUSAL_CONV, ConvCall, _run_conv, _like_input, mutates=_CONV_STATE)
define_named_op(
    LINEAR_ATTENTION,
    LinearAttentionCall,
    _run_linear_attention,
    _like_values,
    mutates=_CONV_STATE + _SCAN_STATE,
)
define_named_op(
    SELECTIVE_SCAN, SelectiveScanCall, _run_selective_scan, _like_input, mutates=_SCAN_STATE
)
define_named_op(GATED_RMS_NORM, GatedNormCall, _run_gated_norm, _like_input)
