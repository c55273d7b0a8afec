"""The attention backends, by the name that `attention_backend` and `Batch` give."""

from stepgraph.kernels.attention.backend import AttentionBackend
from stepgraph.kernels.attention.flex_backend import FlexBackend
from stepgraph.kernels.attention.paged_backend import PagedBackend

DEFAULT_BACKEND: AttentionBackend = PagedBackend()
BACKENDS = {backend.name: backend for backend in (DEFAULT_BACKEND, FlexBackend())}
