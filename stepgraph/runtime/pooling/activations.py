"""The last steps of a result, which each request chooses. They run on the host."""

import numpy as np
import torch

from stepgraph.models.layers.task_head import HEAD_ACTIVATIONS
from stepgraph.models.pooling import PoolingConfig
from stepgraph.pooling_params import EMBEDDING_TASKS, PoolingParams


def activate(rows: np.ndarray, params: PoolingParams, config: PoolingConfig) -> np.ndarray:
    """`rows` is [num_rows, size], and is left as it is. `params` are from `ParamsResolver`."""
    if params.task in EMBEDDING_TASKS:
        if params.normalize is None:
            rows = unit_length(rows)
        rows = np.ascontiguousarray(rows[:, : params.dimensions])
        return unit_length(rows) if params.normalize else rows

    if params.returned_token_ids:
        rows = np.ascontiguousarray(rows[:, params.returned_token_ids])
    logits = (rows - config.logit_mean) / config.logit_sigma
    if not params.use_activation:
        return logits
    if config.activation is None and logits.shape[1] > 1:
        return torch.from_numpy(logits).softmax(1).numpy()
    return HEAD_ACTIVATIONS[config.activation or "sigmoid"](torch.from_numpy(logits)).numpy()


def unit_length(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)
