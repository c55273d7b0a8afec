"""Models from a hub that runs in this process."""

import json
import shutil

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants

from stepgraph import SamplingParams
from stepgraph.models.loading.checkpoint import Checkpoint
from tests.checkpoints import save_checkpoint
from tests.engines import complete, greedy, small_llm
from tests.models.loading.mock_hub import serving
from tests.models.quantization.engines import SMALL, edited, fresh_logprobs, logprobs_of

NAME = "someone/model"
PROMPT = {"prompt_token_ids": [5, 6, 7]}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return save_checkpoint("qwen3", tmp_path_factory.mktemp("hub"), max_shard_size="300KB")


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    with serving(shutil.copytree(sharded, tmp_path / "served"), tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def answer(model):
    with small_llm(model, skip_tokenizer_init=True) as llm:
        return complete(llm, PROMPT, SamplingParams(temperature=0, max_tokens=8)).token_ids


@pytest.mark.parametrize(
    ("filename", "status"),
    [
        ("generation_config.json", 503),
        ("generation_config.json", 429),
        ("model.safetensors", 500),
        ("adapter_config.json", 503),
    ],
)
def test_a_file_that_cannot_be_fetched_is_not_absent(hub, filename, status):
    hub.failures[filename] = status
    with pytest.raises(ValueError, match=f"cannot get {filename} of '{NAME}'.*{status}"):
        answer(NAME)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_offline_after_one_run_gives_the_same_result(hub, go_offline, llm, is_mirror):
    hub.is_mirror = is_mirror
    tokens = complete(llm, PROMPT, greedy(2)).token_ids
    (hub.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens[1]}))
    online = answer(NAME)
    assert len(online) <= 2
    assert Checkpoint(NAME).find("modules.json") is None

    hub.failures = dict.fromkeys(["generation_config.json", "model.safetensors"], 503)
    assert answer(NAME) == online
    go_offline()
    assert answer(NAME) == online
    assert Checkpoint(NAME).find("modules.json") is None
    with pytest.raises(ValueError, match=r"cannot get never_asked_for\.json"):
        Checkpoint(NAME).find("never_asked_for.json")


def test_a_push_during_a_download_does_not_mix_two_commits(hub, tmp_path):
    shards = {path.name: path.read_bytes() for path in hub.folder.glob("*.safetensors")}
    checkpoint = Checkpoint(NAME)
    checkpoint.find(min(shards))
    pushed = shutil.copytree(hub.folder, tmp_path / "pushed")
    (pushed / max(shards)).write_bytes(b"newer weights")
    hub.push(pushed, "d" * 40)
    assert {path.name: path.read_bytes() for path in checkpoint.weight_files("auto")} == shards
    assert Checkpoint(NAME).find(max(shards)).read_bytes() == b"newer weights"


def cache_with_transformers():
    transformers.AutoModelForCausalLM.from_pretrained(NAME)


def cache_with_hf_download():
    if not hasattr(huggingface_hub, "get_cached_repo_tree"):
        pytest.skip("this huggingface_hub keeps no list of a repository's files")
    huggingface_hub.snapshot_download(NAME, max_workers=1)


@pytest.mark.parametrize("fill_cache", [cache_with_transformers, cache_with_hf_download])
def test_a_model_that_another_tool_cached_runs_offline(hub, go_offline, fill_cache):
    (hub.folder / "generation_config.json").unlink()
    fill_cache()
    go_offline()
    assert answer(NAME) == answer(hub.folder)


def test_offline_the_cached_form_of_the_weights_is_used(hub, go_offline):
    for file in hub.folder.iterdir():
        huggingface_hub.hf_hub_download(NAME, file.name)
    go_offline()
    assert answer(NAME) == answer(hub.folder)


@pytest.mark.parametrize(("name", "method"), [("gptq", "gptq"), ("modelopt-kv", "modelopt")])
def test_a_scheme_in_its_own_file_and_autogptqs_name_for_the_weights(
    hub, go_offline, tmp_path, name, method
):
    hub.folder = edited(name, tmp_path / "early", quantization_config=None)
    if method == "gptq":
        (hub.folder / "model.safetensors").rename(hub.folder / "gptq_model-4bit-32g.safetensors")

    def logprobs(**arguments):
        with small_llm(NAME, max_num_batched_tokens=23, **SMALL, **arguments) as llm:
            return logprobs_of(llm).tolist()

    if method == "gptq":
        with pytest.raises(ValueError, match='pass quantization="gptq"'):
            logprobs()
    asked = "gptq" if method == "gptq" else None
    online = logprobs(quantization=asked)
    go_offline()
    assert logprobs(quantization=asked) == online == fresh_logprobs(name).tolist()
