import json
import os
import shutil
import stat
import struct
import threading
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from stepgraph import KVTransferConfig, eager, register_model
from stepgraph.models import registry
from stepgraph.models.families.qwen import Qwen3
from stepgraph.runtime.kv_connectors import folder as folder_connector
from stepgraph.runtime.kv_connectors.block_files import BlockFiles
from tests.checkpoints import logprob_errors
from tests.engines import (
    engine_of,
    fill_kv_cache_with_nan,
    greedy,
    metric,
    prompts_of,
    run,
    run_ahead,
    run_python,
    sampled,
    small_llm,
    tokens_of,
)
from tests.marks import slow
from tests.runtime.speculation.drafters import acceptance, speculating
from tests.runtime.weights.test_updates import with_config

SCORED = greedy(2, logprobs=1)
BLOCK_BYTES = 3 * 2 * 2 * 16 * 32 * 4


def on_host(**options):
    return {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": options}


def in_folder(folder, role="kv_both", **options):
    extra = {"shared_storage_path": str(folder), **options}
    fields = {"kv_connector": "SharedStorageConnector", "kv_connector_extra_config": extra}
    return fields | {"kv_role": role}


@pytest.fixture
def transfer(kind, tmp_path):
    return on_host(cpu_bytes_to_use=2**22) if kind == "host" else in_folder(tmp_path)


def clear_kv_cache(llm):
    """So that whatever is found must have been loaded."""
    llm.reset_prefix_cache()
    fill_kv_cache_with_nan(llm)


def next_turn(outputs):
    return [
        {"prompt_token_ids": [*x.prompt_token_ids, *x.outputs[0].token_ids, 5]} for x in outputs
    ]


def cached(llm, folder, prompts, params=SCORED, **options):
    outputs = run(llm, prompts, params, **options)
    if folder:
        assert max(logprob_errors(folder, output).max() for output in outputs) < 1e-3
    return [output.num_cached_tokens for output in outputs]


@pytest.mark.parametrize(
    ("kind", "name"), [("host", "qwen3"), ("folder", "gemma2"), ("folder", "deepseek-v2-lite")]
)
def test_prompts_and_outputs_are_loaded_instead_of_computed(checkpoint, transfer, name):
    with small_llm(checkpoint(name), kv_transfer_config=transfer) as llm:
        prompts = next_turn(run(llm, prompts_of(107, 27, 10), greedy(8)))
        clear_kv_cache(llm)
        assert cached(llm, checkpoint(name), prompts) == [112, 32, 16]


@pytest.mark.parametrize("kind", ["host", slow("folder")])
def test_loads_follow_preemptions(tiny, llm, transfer):
    job = prompts_of(60, 44, 46, 30), sampled(24, seed=1, logprobs=1)
    expected = tokens_of(run(llm, *job))
    with small_llm(tiny, kv_transfer_config=transfer, num_gpu_blocks_override=12) as small:
        run_ahead(small)
        for _ in range(2):
            outputs = run(small, *job)
            assert tokens_of(outputs) == expected
            clear_kv_cache(small)
        assert metric(small, "num_preemptions") > 2
        assert cached(small, tiny, next_turn(outputs)) == [80, 64, 64, 48]


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("folder", "eagle3"),
        slow("host", "ngram"),
        slow("host", "draft_model"),
        slow("host", "peagle"),
    ],
)
def test_rejected_drafts_are_never_stored(setup, transfer, method):
    target, drafting = setup(method)
    few = [7, 8, 9] if method == "ngram" else None  # so that some drafts are right
    params = sampled(50, seed=2, allowed_token_ids=few, temperature=5)
    with speculating(
        target, drafting, kv_transfer_config=transfer, num_gpu_blocks_override=12
    ) as llm:
        prompts = next_turn(run(llm, prompts_of(30, 9, 20, 41), params))
        drafted, kept = acceptance(llm)
        assert 0 < sum(kept) < drafted and metric(llm, "num_preemptions")
        clear_kv_cache(llm)
        assert cached(llm, target, prompts) == [64, 48, 64, 80]


def test_entries_go_by_weights_adapter_and_dtype(tiny, retrained, adapters, tmp_path):
    prompt, options = prompts_of(40), {"kv_transfer_config": in_folder(tmp_path)}
    with small_llm(tiny, enable_lora=True, **options) as llm:
        assert cached(llm, tiny, prompt) == [0]
        assert cached(llm, None, prompt, lora_request=adapters["blocks"]) == [0]
        llm.reload_weights(retrained)
        assert cached(llm, retrained, prompt) == [0]
        llm.reload_weights(tiny)
        assert cached(llm, tiny, prompt) == [32]
    for change in ({"dtype": "float16"}, {"hf_overrides": {"rms_norm_eps": 0.1}}):
        with small_llm(tiny, **options | change) as llm:
            assert cached(llm, None, prompt) == [0]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3", {"hidden_act": "relu"}),
        ("mixtral", {"num_experts_per_tok": 3}),
        ("gpt-neox", {"use_parallel_residual": False}),
    ],
    ids=["activation", "routing", "transformers' code"],
)
def test_equal_weights_under_another_config_miss(checkpoint, tmp_path, name, change):
    first = checkpoint(name)
    other = with_config(first, tmp_path / "other", lambda x: x | change)
    noted = with_config(first, tmp_path / "noted", lambda x: x | {"transformers_version": "4.0.0"})
    for folder, expected in [(first, 0), (other, 0), (noted, 48)]:
        with small_llm(folder, kv_transfer_config=in_folder(tmp_path / "store")) as llm:
            assert cached(llm, folder, prompts_of(50), greedy(2, logprobs=1)) == [expected]


def test_entries_go_by_the_drafters_config(setup, tmp_path):
    target, drafting = setup("draft_model")
    other = with_config(drafting["model"], tmp_path / "other", lambda x: x | {"hidden_act": "relu"})
    transfer = in_folder(tmp_path / "store")
    for change, expected in [({}, 0), ({"model": other}, 0), ({}, 32)]:
        with speculating(target, drafting | change, kv_transfer_config=transfer) as llm:
            assert cached(llm, None, prompts_of(40), greedy(1)) == [expected]


@eager
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


class Amplified(Qwen3):
    """A user's model, whose results depend on more than its config and weights."""

    def __init__(self, config):
        super().__init__(config)
        shift = torch.full((64,), float(os.environ["SHIFT"]))
        self.register_buffer("shift", shift, persistent=False)

    def forward(self, tokens, batch):
        x = doubled(self.embed_tokens(tokens)) * float(os.environ["GAIN"]) + self.shift
        for layer in self.layers:
            x = layer(x, self.rotary, batch)
        return self.norm(x)


def test_entries_of_a_users_model_go_by_what_it_computes(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_architectures", dict(registry._architectures))
    register_model("Amplified", Amplified)
    folder = with_config(tiny, tmp_path / "model", lambda x: x | {"architectures": ["Amplified"]})
    transfer = in_folder(tmp_path / "store")
    for gain, shift, expected in [(2, 0, 0), (0.5, 1, 0), (0.5, 0, 0), (0.5, 0, 32)]:
        monkeypatch.setenv("GAIN", str(gain))
        monkeypatch.setenv("SHIFT", str(shift))
        reference = tiny if (gain, shift) == (0.5, 0) else None
        with small_llm(folder, kv_transfer_config=transfer) as llm:
            assert cached(llm, reference, prompts_of(40), greedy(2, logprobs=1)) == [expected]
    with small_llm(folder, kv_transfer_config=transfer, enable_prompt_embeds=True) as llm:
        assert cached(llm, tiny, prompts_of(40), greedy(2, logprobs=1)) == [32]


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def permissions(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


def test_the_folders_that_it_creates_and_their_files_are_private(tiny, tmp_path, usual_umask):
    store = tmp_path / "new/store"
    with small_llm(tiny, kv_transfer_config=in_folder(store)) as llm:
        run(llm, prompts_of(40), greedy(1))
    assert permissions(store, store.parent) == {0o700}
    assert permissions(*store.iterdir()) == {0o600}


@pytest.mark.parametrize(("folder", "files"), [(0o750, 0o640), (0o1777, 0o600)], ids=oct)
def test_a_users_own_folder_is_shared_as_they_chose(tiny, tmp_path, usual_umask, folder, files):
    tmp_path.chmod(folder)
    with small_llm(tiny, kv_transfer_config=in_folder(tmp_path)) as llm:
        run(llm, prompts_of(40), greedy(1))
    assert permissions(tmp_path) == {folder}
    assert permissions(*tmp_path.iterdir()) == {files}


def test_a_full_folder_loses_only_files_that_a_connector_wrote(tiny, tmp_path):
    theirs = [tmp_path / f"{'a' * 64}.kv", tmp_path / f"{'a' * 64}.{'b' * 32}.partial"]
    for path in theirs:
        path.write_text("another program's data")
    (tmp_path / f"{'c' * 64}.kv").mkdir()
    (tmp_path / f"{'d' * 64}.kv").symlink_to(theirs[0])
    foreign = set(tmp_path.iterdir())
    left_behind = [tmp_path / f"{'e' * 64}.kv", tmp_path / f"{'e' * 64}.{'f' * 32}.partial"]
    left_behind[0].write_bytes(b"SGKV" + bytes(48 + BLOCK_BYTES))  # as under an old key
    left_behind[1].touch()
    transfer = in_folder(tmp_path, max_bytes=3 * (BLOCK_BYTES + 52))
    with small_llm(tiny, kv_transfer_config=transfer) as llm:
        run(llm, prompts_of(200), greedy(1))
    ours = set(tmp_path.iterdir()) - foreign
    assert all(path.exists() for path in foreign)
    assert len(ours) == 3 and ours.isdisjoint(left_behind)


def test_keys_stay_the_same_from_one_version_to_the_next(checkpoint, tmp_path):
    """If this fails, users' stored entries will miss: raise KEY_VERSION, and say so."""
    config = {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 517,
        "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256,
    }  # fmt: skip
    folder = with_config(checkpoint("llama"), tmp_path / "model", lambda _: config)
    weights = load_file(checkpoint("llama") / "model.safetensors")
    patterned = {
        name: torch.arange(x.numel()).view(x.shape) % 7 / 64 for name, x in weights.items()
    }
    save_file(patterned, folder / "model.safetensors")
    with small_llm(folder, kv_transfer_config=in_folder(tmp_path / "store")) as llm:
        run(llm, {"prompt_token_ids": list(range(20))}, greedy(1))
    assert [path.name[:16] for path in (tmp_path / "store").iterdir()] == ["4cd7068d20e3434c"]


@pytest.mark.parametrize("producer_is", ["an engine", slow("a process")])
def test_one_engine_prefills_and_another_decodes(tiny, tmp_path, producer_is):
    producer = """
        import json, sys
        from tests.engines import greedy, prompts_of, run, small_llm
        llm = small_llm(sys.argv[1], kv_transfer_config=json.loads(sys.argv[2]),
                        skip_tokenizer_init=True, max_model_len=200)
        run(llm, prompts_of(100, 33), greedy(1))
    """
    model, store = shutil.copytree(tiny, tmp_path / "elsewhere"), tmp_path / "store"
    producing = in_folder(store, "kv_producer")
    if producer_is == "a process":
        run_python(producer, model, json.dumps(producing))
    else:
        with small_llm(model, kv_transfer_config=producing, max_model_len=200) as llm:
            run(llm, prompts_of(100, 33), greedy(1))
    with small_llm(tiny, kv_transfer_config=in_folder(store, "kv_consumer")) as llm:
        assert cached(llm, tiny, prompts_of(100, 33)) == [96, 32]
    files = {path.stem: path.read_bytes() for path in store.iterdir()}
    assert len(files) == 8
    for key, data in files.items():  # the format that the docs give
        fields = b"SGKV", 1, bytes.fromhex(key), BLOCK_BYTES, zlib.crc32(data[52:])
        assert struct.unpack("<4sI32sQI", data[:52]) == fields


@pytest.mark.parametrize("damage", ["missing", "cut", "flipped", "newer"])
def test_a_missing_or_damaged_entry_is_computed_again(tiny, tmp_path, damage):
    with small_llm(tiny, kv_transfer_config=in_folder(tmp_path)) as llm:
        run(llm, prompts_of(20), greedy(1))
        (first,) = tmp_path.iterdir()
        run(llm, prompts_of(40), greedy(1))
        (second,) = set(tmp_path.iterdir()) - {first}
        data = second.read_bytes()
        second.unlink()
        if damage != "missing":
            flipped, newer = data[:-1] + bytes([data[-1] ^ 1]), b"SGKV\2" + data[5:]
            second.write_bytes({"cut": data[:-9], "flipped": flipped, "newer": newer}[damage])
        for expected in (16, 32):
            clear_kv_cache(llm)
            assert cached(llm, tiny, prompts_of(40)) == [expected]


@pytest.mark.parametrize("kind", ["host", "folder"])
def test_a_full_store_drops_what_was_used_longest_ago(tiny, tmp_path, kind):
    size, notes = 8 * (BLOCK_BYTES + 52), tmp_path / "notes.txt"
    notes.touch()
    transfer = (
        on_host(cpu_bytes_to_use=size) if kind == "host" else in_folder(tmp_path, max_bytes=size)
    )
    with small_llm(tiny, kv_transfer_config=transfer) as llm:
        found = []
        for seed in (0, 1, 0, 2, 0, 3, 1):
            found += cached(llm, tiny, prompts_of(50, seed=seed), greedy(1, logprobs=0))
            clear_kv_cache(llm)
            assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= size
    assert found == [0, 0, 48, 0, 48, 0, 0] and notes.exists()


def test_a_folder_that_takes_no_writes_does_not_stop_a_run(tiny, tmp_path, caplog):
    with small_llm(tiny, kv_transfer_config=in_folder(tmp_path / "gone")) as llm:
        (tmp_path / "gone").rmdir()
        assert cached(llm, tiny, prompts_of(70)) == [0]
    assert caplog.text.count("cannot save KV blocks") == 1


def test_blocks_on_the_host_outlast_sleep(tiny):
    with small_llm(tiny, kv_transfer_config=on_host(), enable_sleep_mode=True) as llm:
        run(llm, prompts_of(40), greedy(1))
        llm.sleep(), llm.wake_up()
        assert cached(llm, tiny, prompts_of(40)) == [32]


def test_bad_configs_are_refused(tiny):
    for fields, message in [
        ({"kv_connector": "NixlConnector"}, "kv_connector must be one of"),
        ({"kv_connector": "ExampleConnector"}, "shared_storage_path must be a name or a path"),
        (on_host(cpu_bytes=1), "nearest known one is 'cpu_bytes_to_use'"),
        (on_host() | {"kv_role": "kv_producer"}, "kv_role of OffloadingConnector"),
        (on_host(cpu_bytes_to_use=9), "at least two blocks"),
        (in_folder(tiny / "config.json"), "cannot be a folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            small_llm(tiny, kv_transfer_config=KVTransferConfig(**fields))
    with pytest.raises(ValueError, match="leave prefix caching on"):
        small_llm(tiny, kv_transfer_config=on_host(), enable_prefix_caching=False)


def hold_until_steps_have_run(monkeypatch, llm, method, steps):
    """A disk that answers only once `steps` more steps have run. Returns whether they did."""
    core, real = engine_of(llm).core, getattr(BlockFiles, method)
    asked, went_on, waits = threading.Event(), threading.Event(), []
    step, remaining = core.step, iter(range(steps, -1, -1))

    def slowly(*arguments):
        asked.set()
        waits.append(went_on.wait(20))
        went_on.set()
        return real(*arguments)

    def counted_step():
        if asked.wait(0.01) and not next(remaining, 0):
            went_on.set()
        return step()

    monkeypatch.setattr(BlockFiles, method, slowly)
    monkeypatch.setattr(core, "step", counted_step)
    return waits


def test_steps_go_on_while_blocks_are_written(tiny, tmp_path, monkeypatch):
    with small_llm(tiny, kv_transfer_config=in_folder(tmp_path)) as llm:
        waits = hold_until_steps_have_run(monkeypatch, llm, "write", steps=5)
        run(llm, prompts_of(40, 17), [greedy(20), greedy(1)])  # the second's output must wait
    assert waits
    assert all(waits)


def test_steps_go_on_while_blocks_are_read(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_connector, "_MAX_INLINE_BYTES", 0)
    stored = prompts_of(100)
    with small_llm(tiny, kv_transfer_config=in_folder(tmp_path)) as llm:
        run(llm, stored, greedy(1))
        clear_kv_cache(llm)
        waits = hold_until_steps_have_run(monkeypatch, llm, "read", steps=5)
        prompts, params = prompts_of(9, seed=1) + stored, [greedy(30, logprobs=1), SCORED]
        assert cached(llm, tiny, prompts, params, priority=[0, 1]) == [0, 96]
    assert waits
    assert all(waits)


def test_a_prompts_blocks_are_on_a_slow_disk_before_its_result(tiny, tmp_path, monkeypatch):
    write = BlockFiles.write
    monkeypatch.setattr(BlockFiles, "write", lambda *x: (threading.Event().wait(0.2), write(*x)))
    (prompt,), (other,) = prompts_of(50), prompts_of(3, seed=1)
    with small_llm(tiny, kv_transfer_config=in_folder(tmp_path)) as llm:
        results = llm.generate_unordered([(prompt, greedy(1)), (other, greedy(10))])
        assert next(results)[0] == 0
        assert len(list(tmp_path.glob("*.kv"))) == 3


@pytest.mark.slow
def test_it_works_in_a_thread_that_outlives_the_main_one(tiny, tmp_path):
    code = """
    import sys, threading
    from stepgraph import KVTransferConfig
    from tests.engines import greedy, prompts_of, run, small_llm

    store = {"shared_storage_path": sys.argv[2]}
    config = KVTransferConfig(kv_connector="ExampleConnector", kv_connector_extra_config=store)
    llm = small_llm(sys.argv[1], kv_transfer_config=config)

    def serve():
        threading.main_thread().join()
        run(llm, prompts_of(50), greedy(1))

    threading.Thread(target=serve).start()
    """
    run_python(code, tiny, tmp_path)
    assert len(list(tmp_path.glob("*.kv"))) == 3
