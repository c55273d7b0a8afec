"""How much of a checkpoint a rank reads from the disk, and how much of it stays in memory."""

import ctypes
import json
import mmap
import os
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from stepgraph.models.loading.mapped import prefetch, release
from stepgraph.models.loading.weight_files import read_weights
from tests.runtime.weights.shards import Rank

SIZE = 256
NUM_LAYERS = 8
FIELDS = {
    "hidden_size": SIZE,
    "num_hidden_layers": NUM_LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 1000,
    "max_position_embeddings": 64,
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
FOUR = {"tensor_parallel_size": 4}

linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def write(folder, mlps, width, fields):
    shapes = dict.fromkeys(["embed_tokens", "lm_head"], (1000, SIZE)) | {"norm": (SIZE,)}
    for layer in (f"layers.{index}" for index in range(NUM_LAYERS)):
        shapes |= {f"{layer}.{x}_layernorm": (SIZE,) for x in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{x}_proj": (SIZE, SIZE) for x in "qkvo"}
        for mlp in mlps:
            shapes |= {f"{layer}.{mlp}.{x}_proj": (width, SIZE) for x in ("gate", "up")}
            shapes[f"{layer}.{mlp}.down_proj"] = (SIZE, width)
        if len(mlps) > 1:
            shapes[f"{layer}.mlp.gate"] = (len(mlps), SIZE)
    tensors = {}
    for name, shape in shapes.items():
        is_fp8 = "quantization_config" in fields and name.endswith("_proj")
        dtype = torch.float8_e4m3fn if is_fp8 else torch.bfloat16
        tensors[f"{name}.weight"] = torch.ones(shape, dtype=dtype)
        if is_fp8:
            tensors[f"{name}.weight_scale_inv"] = torch.ones(shape[0] // 128, shape[1] // 128)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(FIELDS | fields | {"intermediate_size": width}))
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """A quarter of a row of `down_proj` is four pages."""
    fields = {"architectures": ["LlamaForCausalLM"]}
    return write(tmp_path_factory.mktemp("dense"), ["mlp"], 2**15, fields)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    fields = {"architectures": ["MixtralForCausalLM"], "num_local_experts": 8, **FP8}
    mlps = [f"mlp.experts.{index}" for index in range(8)]
    return write(tmp_path_factory.mktemp("experts"), mlps, 2**12, fields)


def cached_share(path):
    """Of the file's pages, in the page cache."""
    mapped = np.memmap(path, mode="r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    arguments = ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(len(mapped))
    assert ctypes.CDLL(None).mincore(*arguments, ctypes.c_void_p(pages.ctypes.data)) == 0
    return (pages & 1).mean()


def resident_share(path):
    """Of the file's pages, in this process."""
    kibibytes = 0
    in_file = False
    with open("/proc/self/smaps") as lines:
        for line in lines:
            name, value, *_ = line.split()
            if not name.endswith(":"):
                in_file = line.rstrip().endswith(str(path))
            elif in_file and name == "Rss:":
                kibibytes += int(value)
    return 1024 * kibibytes / path.stat().st_size


@linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        ("dense", {"shard": 1, **FOUR}),
        ("dense", {"stage": 1, "pipeline_parallel_size": 4}),
        ("experts", {"shard": 1, "enable_expert_parallel": True, **FOUR}),
        ("experts", {"stage": 2, "pipeline_parallel_size": 4}),
    ],
    ids=["tensors", "stages", "fp8 experts", "fp8 stages"],
)
def test_one_of_four_ranks_reads_about_a_quarter(request, model, arguments):
    path = request.getfixturevalue(model) / "model.safetensors"
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_share(path) > 0.01:
        pytest.skip("this file system keeps its files in memory")
    Rank(path.parent, **arguments).load()
    assert 0.24 < cached_share(path) < 0.33


@linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "arguments"),
    [("dense", {}), ("dense", {"quantization": "fp8"}), ("experts", {}), ("experts", FOUR)],
    ids=["whole", "fp8 on load", "fp8", "fp8 shard"],
)
def test_the_checkpoint_leaves_memory_as_it_is_loaded(request, monkeypatch, model, arguments):
    path = request.getfixturevalue(model) / "model.safetensors"
    rank = Rank(path.parent, **arguments)
    shares = []
    map_weights = rank.model.map_weights

    def sampling(name, tensor):
        if name.endswith("input_layernorm.weight"):
            shares.append(resident_share(path))
        return map_weights(name, tensor)

    monkeypatch.setattr(rank.model, "map_weights", sampling)
    held = list(rank.tensors())  # as a drafter holds them
    monkeypatch.setattr(rank, "tensors", lambda: held)
    rank.load()
    assert len(shares) == NUM_LAYERS and max(*shares, resident_share(path)) < 0.05


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
def test_mapped_tensors_keep_their_values(tmp_path, suffix):
    raw = torch.randint(0, 2, (6, 4096), dtype=torch.uint8)
    kinds = "bool int8 int16 int32 int64 float16 bfloat16 float32 float64 float8_e4m3fn"
    kinds += " float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    tensors = {kind: raw.clone().view(getattr(torch, kind)) for kind in kinds.split()}
    tensors |= {"odd": raw[0, :3].clone(), "scalar": torch.tensor(2.5), "empty": torch.ones(0, 2)}
    path = tmp_path / f"weights{suffix}"
    if suffix == ".bin":
        torch.save(tensors, path)
    else:
        save_file(tensors, path)
        tensors = load_file(path)
    mapped = dict(read_weights(path))
    assert mapped.keys() == tensors.keys()
    for name, expected in tensors.items():
        for tensor in mapped[name], expected:  # the second is none of ours, and is left alone
            prefetch(tensor)
            release(tensor)
        assert (mapped[name].dtype, mapped[name].shape) == (expected.dtype, expected.shape)
        assert torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (mapped[name], expected)))


def test_files_that_torch_cannot_view_are_refused(tmp_path):
    """A row of three FP4 values ends inside a byte."""
    header = json.dumps({"odd": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]}}).encode()
    path = tmp_path / "weights.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    with pytest.raises(ValueError, match="odd number of FP4 values"):
        read_weights(path)
    torch.save([torch.ones(1)], path := tmp_path / "weights.bin")
    with pytest.raises(ValueError, match="holds a list"):
        read_weights(path)
