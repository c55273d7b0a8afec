"""Models with recurrent layers give one process's results under every kind of split."""

import pytest
import torch

from stepgraph.models.sharding.recurrent import shard_mixers
from stepgraph.models.sharding.tensor_parallel import RankGroup
from tests.checkpoints import QUANTIZED_CHECKPOINTS, RECURRENT, reference_model, save_checkpoint
from tests.runtime.distributed.ranks import EXPERTS, STAGES, TENSORS, launch
from tests.runtime.distributed.test_launched import COMPILED, SPREAD, in_parts
from tests.runtime.distributed.test_one_process import meta_model
from tests.runtime.lora.adapters import save_adapter
from tests.runtime.lora.test_recurrent import TARGETS
from tests.runtime.speculation.drafters import save_with_qwen_head

SNAPSHOTS = {"snapshots": True}


def changed(name, folder, **fields):
    family, usual = RECURRENT[name]
    return save_checkpoint((family, usual | fields), folder)


@pytest.mark.parametrize(
    ("name", "ranks", "message"),
    [
        ("qwen3.5", 4, "4 ranks cannot share 2 linear attention key heads"),
        ("qwen3-next", 3, "3 ranks cannot share 2 linear attention key heads"),
        ("mamba", 3, "3 ranks cannot share 128 channels of a Mamba layer"),
        ("mamba2", 3, "3 ranks cannot share 8 Mamba-2 heads"),
        ("nemotron-h", 4, "4 ranks cannot share 2 groups of a Mamba-2 layer's norm"),
        ("lfm2", 3, "3 ranks cannot share 64 channels of a convolution"),
    ],
)
def test_sizes_that_do_not_divide_are_refused(checkpoint, name, ranks, message):
    with pytest.raises(ValueError, match=message):
        shard_mixers(meta_model(checkpoint(name)), RankGroup(tuple(range(ranks)), 0), None)


@pytest.mark.slow
@in_parts
@pytest.mark.parametrize("split", [TENSORS, STAGES], ids=["tensors", "stages"])
def test_every_family(checkpoint, split, part):
    """The first stage of Granite and LFM2 has no attention."""
    launch(2, *((checkpoint(name), split | SNAPSHOTS) for name in list(RECURRENT)[part]))


@pytest.mark.slow
def test_four_ranks(checkpoint, tmp_path):
    """Ranks share a group of Mamba-2 heads or a KV head, and a stage may have no cache at all."""
    four_shards = {"tensor_parallel_size": 4} | SNAPSHOTS
    four_key_heads = changed("qwen3.5", tmp_path / "qwen", linear_num_key_heads=4)
    one_layer_a_stage = changed("nemotron-h", tmp_path / "nemotron", hybrid_override_pattern="EM-*")
    launch(
        4,
        *(
            (x, four_shards)
            for x in (checkpoint("mamba2"), checkpoint("granite-h"), four_key_heads)
        ),
        (one_layer_a_stage, {"pipeline_parallel_size": 4} | SNAPSHOTS),
        (checkpoint("nemotron-h"), TENSORS | STAGES | SNAPSHOTS),
    )


@pytest.mark.slow
def test_a_float32_residual_is_not_rounded_between_stages(checkpoint):
    launch(2, (checkpoint("mamba"), STAGES | {"dtype": "bfloat16", "exact": True}))


@pytest.mark.slow
def test_experts_spread_over_shards_and_over_replicas(checkpoint, tmp_path):
    sparse = changed("nemotron-h", tmp_path, hybrid_override_pattern="ME*E")
    folders = (checkpoint("qwen3.5-moe"), sparse)
    launch(2, *((x, split | SNAPSHOTS) for x in folders for split in (SPREAD, EXPERTS)))


@pytest.mark.slow
def test_quantized_weights(checkpoint):
    # A shard of a row-parallel layer takes its scales from its own inputs.
    at_load = {"quantization": "fp8", "quantize_activations": False, "median_error": 0.1}
    cases = [(checkpoint(name), TENSORS | at_load) for name in ("mamba", "granite-h-dense")]
    launch(2, (QUANTIZED_CHECKPOINTS / "auto-round-qwen3.5", TENSORS), *cases)


@pytest.mark.slow
def test_mtp_heads(tmp_path):
    cases = []
    for name, ranks in (("qwen3.5-moe", 2), ("qwen3.5", 1)):
        drafting = {"method": "mtp", "back_off": False, "draft_tensor_parallel_size": ranks}
        folder = save_with_qwen_head(name, tmp_path / name)
        cases.append((folder, TENSORS | SNAPSHOTS | {"speculative_config": drafting}))
    launch(2, *cases)


@pytest.mark.slow
@in_parts
def test_adapters_and_new_weights(checkpoint, tmp_path, part):
    cases = []
    for name in ["qwen3.5", "mamba", "granite-h-dense", "qwen3-next", "lfm2"][part]:
        trained = save_checkpoint(name, tmp_path / name, seed=1)
        torch.save(reference_model(trained).state_dict(), trained / "trainer.pt")
        adapter = save_adapter(trained, tmp_path / f"{name}-lora", target_modules=TARGETS[name])
        training = {"enable_lora": True, "enable_sleep_mode": True}
        training |= {"adapters": [adapter.lora_path], "retrained": trained}
        cases.append((checkpoint(name), TENSORS | SNAPSHOTS | training))
    launch(2, *cases)


@pytest.mark.slow
@in_parts
def test_compiled(checkpoint, part):
    pairs = [("qwen3.5-moe", TENSORS), ("granite-h-dense", TENSORS), ("nemotron-h", STAGES)]
    launch(2, *((checkpoint(name), split | COMPILED | SNAPSHOTS) for name, split in pairs[part]))
