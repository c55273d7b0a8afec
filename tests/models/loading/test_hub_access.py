"""`download_dir` and `hf_token`, against a hub that refuses requests without the token."""

import io
import json
import logging
import os
import shutil
import traceback
from pathlib import Path

import pytest
from huggingface_hub import constants

from stepgraph import LoRARequest
from stepgraph.cli.main import main
from tests.engines import complete, greedy, run, run_python, small_llm, tokens_of
from tests.models.loading.mock_hub import serving
from tests.runtime.lora.adapters import KINDS, save_adapter
from tests.runtime.multimodal.checkpoints import picture, save_embedder, save_vision
from tests.runtime.multimodal.qwen_vl import logprob_error, prompt_with, save_qwen_vl

NAME = "someone/model"
TOKEN = "hf_given_by_the_test"
LOGIN = "hf_of_the_login"


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", LOGIN)
    with serving(tiny, tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def access(hub, tmp_path, caplog, capfd):
    """The arguments for `LLM`. After the test, it checks where the files and the token went."""
    caplog.set_level(logging.DEBUG, "stepgraph")
    hub.token = TOKEN
    yield {"download_dir": str(tmp_path / "downloads"), "hf_token": TOKEN}
    assert hub.requests
    assert [path for path, header in hub.requests if header != f"Bearer {TOKEN}"] == []
    assert not Path(constants.HF_HUB_CACHE).exists()
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert TOKEN not in "".join([*capfd.readouterr(), *messages])
    files = [*tmp_path.rglob("*"), *Path(os.environ["STEPGRAPH_CACHE_DIR"]).rglob("*.json")]
    assert [x for x in files if x.is_file() and TOKEN.encode() in x.read_bytes()] == []


def downloaded(access):
    folders = Path(access["download_dir"]).glob("models--someone--*")
    return {folder.name.rpartition("--")[2] for folder in folders}


def test_a_model_its_tokenizer_its_draft_and_new_weights(hub, access, llm, tmp_path):
    draft = {"model": "someone/draft", "num_speculative_tokens": 2}
    with small_llm(NAME, tokenizer="someone/words", speculative_config=draft, **access) as ours:
        ours.reload_weights("someone/tuned")
        assert complete(ours, "The tide", greedy(4)) == complete(llm, "The tide", greedy(4))
        explained = io.StringIO()
        ours.explain(explained)
        tokenizer = ours.get_tokenizer()
        tokenizer.save_pretrained(tmp_path / "saved")
        assert tokenizer.name_or_path == "someone/words"
        shown = [ours, ours._config, ours._config.hub_access, ours.llm_engine, tokenizer]
        assert TOKEN not in repr(shown) + explained.getvalue()
    assert downloaded(access) == {"model", "words", "draft", "tuned"}


def test_further_chat_templates_and_then_offline(hub, access, tiny, tmp_path, monkeypatch):
    hub.folder = shutil.copytree(tiny, tmp_path / "served")
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        with small_llm(NAME, **access) as llm:
            assert llm.get_tokenizer().chat_template["tool_use"] == "tools"


def test_download_dir_with_the_token_of_the_login(hub, tmp_path, monkeypatch):
    hub.token = LOGIN
    monkeypatch.setenv("HOME", str(tmp_path))
    small_llm(NAME, download_dir="~/downloads").close()
    assert downloaded({"download_dir": tmp_path / "downloads"}) == {"model"}
    assert not Path(constants.HF_HUB_CACHE).exists()


def test_false_sends_no_token(hub):
    small_llm(NAME, hf_token=False).close()
    assert {header for _, header in hub.requests} == {None}


@pytest.mark.parametrize(
    ("token", "message"),
    [(TOKEN, "401.*pass hf_token"), (TOKEN + "\n", "whitespace"), (TOKEN + "é", "ASCII")],
    ids=["wrong", "newline", "accent"],
)
def test_an_error_does_not_show_the_token(hub, token, message):
    hub.token = "hf_another"
    with pytest.raises(ValueError, match=message) as raised:
        small_llm(NAME, hf_token=token)
    assert TOKEN not in "".join(traceback.format_exception(raised.value))


def test_a_benchmarks_json(access, tmp_path):
    engine = ["--model", NAME, "--compilation-config", "0", "--max-model-len", "64"]
    engine += ["--download-dir", access["download_dir"], "--hf-token", TOKEN]
    sizes = ["--input-len", "4", "--output-len", "2", "--num-prompts", "1"]
    output = ["--output-json", str(tmp_path / "result.json")]
    assert main(["bench", "throughput", *engine, *sizes, *output]) == 0
    assert "hf_token" not in json.loads((tmp_path / "result.json").read_text())["engine_arguments"]


@pytest.mark.slow
def test_a_batch_job(access, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n')
    engine = json.dumps(access | {"compilation_config": 0, "max_model_len": 64})
    files = ["-i", str(tmp_path / "prompts.jsonl"), "-o", str(tmp_path / "results.jsonl")]
    assert main(["generate", NAME, *files, "--engine", engine, "--max-tokens", "2"]) == 0


@pytest.mark.slow
def test_an_adapter(hub, access, tiny, tmp_path):
    local = save_adapter(tiny, tmp_path / "adapter", **KINDS["blocks"])
    hub.folders["someone/adapter"] = tmp_path / "adapter"
    with small_llm(tiny, enable_lora=True, **access) as llm:
        loras = [local, LoRARequest("remote", 2, "someone/adapter")]
        first, second = tokens_of(run(llm, ["a", "a"], greedy(), lora_request=loras))
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_an_image_processor(hub, access, tmp_path, family):
    hub.folder = save_vision(family, tmp_path / "served")
    with small_llm(NAME, **access) as llm:
        run(llm, {"prompt": "<image>", "multi_modal_data": {"image": picture()}}, greedy(2))


@pytest.mark.slow
def test_qwens_image_processor(hub, access, tmp_path):
    hub.folder = save_qwen_vl("qwen3_vl", tmp_path / "served")
    with small_llm(NAME, **access) as llm:
        (output,) = run(llm, prompt_with(picture()), greedy(2, logprobs=1))
    assert logprob_error(hub.folder, [picture()], output) < 2e-3


@pytest.mark.slow
def test_a_pooling_config(hub, access, tmp_path):
    hub.folder = save_embedder("bert", tmp_path / "served")
    with small_llm(NAME, max_model_len=64, **access) as llm:
        llm.embed("a", use_tqdm=False)
    assert list(Path(access["download_dir"]).rglob("1_Pooling/config.json"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [{"model_impl": "transformers"}, {"tensor_parallel_size": 2}], ids=str
)
def test_other_ways_to_run(access, arguments):
    with small_llm(NAME, **access, **arguments) as llm:
        complete(llm, "a", greedy(2))
        llm.get_tokenizer()


@pytest.mark.slow
def test_a_tokenizer_from_the_compile_cache(access):
    code = """
        import json, sys
        from tests.engines import small_llm
        with small_llm("someone/model", **json.loads(sys.argv[1])) as llm:
            print("transformers" in sys.modules, llm.get_tokenizer().name_or_path)
    """
    outputs = [run_python(code, json.dumps(access))[0].split() for _ in range(2)]
    assert outputs == [["True", NAME], ["False", NAME]]


@pytest.mark.slow
def test_lm_evals_class(access):
    from stepgraph.lm_eval import StepgraphLM

    with small_llm(NAME, **access) as llm:
        assert StepgraphLM(llm).tokenizer_name == "someone__model"
