"""From a finished request to its `PoolingRequestOutput`."""

from stepgraph.outputs import PoolingOutput, PoolingRequestOutput
from stepgraph.runtime.request import Request


def pooling_output(request: Request) -> PoolingRequestOutput:
    assert request.pooled is not None
    return PoolingRequestOutput(
        request.id,
        PoolingOutput(request.pooled),
        request.prompt_token_ids.tolist(),
        request.num_cached_tokens,
        request.finished,
        request.metrics,
    )
