"""The sparse attention kernels at DeepSeek's published sizes, on the meta device."""

from types import SimpleNamespace

import torch

from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.weight import Fp8Weight, Weight
from stepgraph.kernels.recurrent.work import STATE_CHUNK_FIELDS, STATE_ROW_FIELDS
from stepgraph.kernels.sparse_attention.calls import (
    Compression,
    PagedEntries,
    SparseAttentionParams,
    Tokens,
    Window,
)


def sparse_attention(kernels, dtype, cache_dtype, token_counts=(1, 32, 512)):
    """V4-Flash and V3.2. The last token count is of a mixed step."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def integers(*shape):
        return empty(*shape, dtype=torch.int32)

    def floats(*shape):
        return empty(*shape, dtype=torch.float32)

    def entries(entry_dim, ratio):
        cache = empty(9, 1, 1, max(1, 16 // ratio), entry_dim, dtype=cache_dtype)
        return PagedEntries(cache, integers(8, 8192), 16, ratio)

    table = floats(9, 64)
    for count in token_counts:
        tokens = Tokens(integers(count), integers(count))
        num_chunks = 64 if count == token_counts[-1] else 0
        work = integers(1 + count, STATE_ROW_FIELDS), integers(1 + num_chunks, STATE_CHUNK_FIELDS)
        for entry_dim, ratio, size in ((512, 4, 8), (128, 4, 8), (512, 128, 128)):
            num_values = size // ratio * entry_dim
            weights = Compression(floats(ratio, num_values), empty(entry_dim), 1e-6, table)
            window = Window(size, empty(9, size, 2 * num_values), *work)
            x = empty(count, 2 * num_values)
            kernels.compress(x, weights, window, entries(entry_dim, ratio), tokens)

        index_inputs = empty(count, 64, 128), empty(count, 64)
        selected = kernels.select_entries(*index_inputs, table, entries(128, 4), tokens, 512)
        inputs = empty(count, 64, 512), empty(count, 512)
        params = SparseAttentionParams(floats(64), empty(512), 1e-6, table, 1.0)
        window = Window(128, empty(9, 128, 512), *work)
        kernels.attend_sparse(*inputs, params, window, entries(512, 4), selected, tokens)
        kernels.attend_sparse(*inputs, params, window, entries(512, 128), None, tokens)
        paged = Window(128, None, None, None)
        kernels.attend_sparse(*inputs, params, paged, entries(512, 1), None, tokens)
        packed = Fp8Weight(empty(8, 1024, 4096, dtype=torch.float8_e4m3fn), floats(8, 1024, 32))
        for weight in (Weight(empty(8, 1024, 4096)), packed):
            kernels.project_groups(empty(count, 8, 4096), Projection(weight), integers(8))

        selected = kernels.select_entries(*index_inputs, None, entries(128, 1), tokens, 2048)
        latent = MLAParams(empty(512), 1e-6, table, True, empty(128 * 256, 512))
        cache, block_table = entries(576, 1).tensors
        batch = SimpleNamespace(positions=tokens[0], owners=tokens[1], block_table=block_table)
        inputs = empty(count, 128, 192), empty(count, 576)
        kernels.attend_sparse_latents(*inputs, latent, selected, cache, batch, 1.0)
