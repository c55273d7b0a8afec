"""From a finished request to its `EmbeddingRequestOutput`."""

import math

from stepgraph.outputs import EmbeddingOutput, EmbeddingRequestOutput
from stepgraph.runtime.request import Request


def embedding_output(request: Request) -> EmbeddingRequestOutput:
    assert request.pooling_params and request.pooled is not None
    vector = request.pooled[: request.pooling_params.dimensions]
    if request.pooling_params.normalize:
        vector = vector / max(math.sqrt(vector.dot(vector)), 1e-12)
    return EmbeddingRequestOutput(
        request.id,
        EmbeddingOutput(vector),
        request.prompt_token_ids.tolist(),
        request.num_cached_tokens,
        request.finished,
        request.metrics,
    )
