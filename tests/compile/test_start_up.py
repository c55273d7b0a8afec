"""What a start leaves out, and what it does side by side."""

import json
import threading
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from stepgraph import compilation_counter, torch_private
from stepgraph.cli.main import main
from stepgraph.compile import program
from stepgraph.compile.passes import PASSES
from stepgraph.graphs.keys import StepKey
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.runtime.assembly import phases
from stepgraph.runtime.weights import background
from tests.checkpoints import VARIANTS, logprob_errors, save_checkpoint
from tests.compile.test_precompile import RECORD_COMPILATIONS
from tests.engines import engine_of, greedy, prompts_of, run, run_python, small_llm

FUSED = {"pass_config": dict.fromkeys(PASSES, True)}
SIZES = {"max_num_seqs": 8, "max_num_batched_tokens": 64}
SLOW_IMPORTS = ["transformers", "torch._dynamo", "torch._inductor", "sympy", "huggingface_hub"]


def assert_matches_transformers(llm, folder):
    outputs = run(llm, prompts_of(70, 9), greedy(3, logprobs=1))
    assert max(logprob_errors(folder, output).max() for output in outputs) < 1e-3


@pytest.mark.slow
def test_after_the_compile_command_a_start_compiles_and_imports_nothing(tiny, tmp_path):
    arguments = SIZES | {"dtype": "float32", "compilation_config": FUSED}
    command = "import sys; from stepgraph.cli.main import main; sys.exit(main(sys.argv[1:]))"
    options = ["--max-model-len", 256, "--engine", json.dumps(arguments)]
    output, _ = run_python(command, "compile", tiny, *options, STEPGRAPH_CACHE_DIR=tmp_path)
    assert str(tmp_path) in output

    start = """
    from stepgraph import LLM, SamplingParams, compilation_counter

    llm = LLM(sys.argv[1], max_model_len=100, **json.loads(sys.argv[2]))
    chat = [{"role": "user", "content": "When is the ferry?"}]
    (output,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=5, stop="?"))
    llm.generate("The tide", SamplingParams(top_p=0.9, logprobs=2, prompt_logprobs=1))
    traces = compilation_counter.num_graphs_seen
    print(json.dumps([output.outputs[0].text, traces, compiled, list(sys.modules)]))
    """
    output, _ = run_python(
        RECORD_COMPILATIONS + start, tiny, json.dumps(arguments), STEPGRAPH_CACHE_DIR=tmp_path
    )
    text, traces, kernels, modules = json.loads(output)
    assert (traces, kernels) == (0, [])
    assert [name for name in SLOW_IMPORTS if name in modules] == []
    with small_llm(tiny) as llm:
        chat = [{"role": "user", "content": "When is the ferry?"}]
        assert text == llm.chat(chat, greedy(5, stop="?", ignore_eos=False))[0].outputs[0].text


@pytest.mark.usefixtures("without_inductor")
def test_the_compile_command_fails_if_it_cannot_fill_the_cache(one_layer, tmp_path, capsys):
    (tmp_path / "file").touch()
    engine = SIZES | {"compilation_config": {"cache_dir": str(tmp_path / "file")}}
    assert main(["compile", str(one_layer), "--engine", json.dumps(engine)]) == 2
    assert "later starts will compile again: the cache is not writable" in capsys.readouterr().err


def test_pieces_with_nothing_to_fuse_need_no_inductor(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_private, "compile_piece", None)
    for traces in (1, 0):
        with (
            compilation_counter.expect(num_graphs_seen=traces),
            small_llm(tiny, compilation_config=FUSED | {"cache_dir": tmp_path}) as llm,
        ):
            assert_matches_transformers(llm, tiny)


class CustomPass:
    def __call__(self, graph):
        pass

    def uuid(self):
        return "custom"


@pytest.mark.usefixtures("without_inductor")
def test_what_a_user_asks_of_inductor_reaches_it(one_layer, traced_pieces):
    def num_compiled(**config):
        before = len(traced_pieces)
        small_llm(one_layer, compilation_config=FUSED | config).close()
        return len(traced_pieces) - before

    assert num_compiled() == 0
    assert num_compiled(inductor_compile_config={"epilogue_fusion": False}) == 2
    with torch._inductor.config.patch(post_grad_custom_post_pass=CustomPass()):
        assert num_compiled() == 2


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_loading_kernels_runs_each_kind_of_layer_once(checkpoint, name):
    def attention_calls():
        key = StepKey(4, 1, decode=False, sampler_level=None, graphed=False)
        with engine.driver.exclusive(), torch.profiler.profile() as profile:
            engine.core.runner.dummy_run(key)
        return sum(event.name == "stepgraph::attention" for event in profile.events())

    with small_llm(checkpoint(name), compilation_config=3) as llm:
        engine = engine_of(llm)
        with engine.compiled.skipping_repeats():
            assert attention_calls() == {"qwen3": 1, "gemma2": 2}[name]  # with and without a window
        assert attention_calls() == 3
        assert_matches_transformers(llm, checkpoint(name))


@pytest.mark.slow
@pytest.mark.usefixtures("without_inductor")
def test_loading_kernels_holds_no_more_large_results_than_a_step(checkpoint, monkeypatch):
    """DeepSeek-V4 has many distinct calls, and the KV cache has taken the memory to spare."""
    store, results, layouts, counts = program._store, [], [], []

    def recording(values, indices, returned):
        store(values, indices, returned)
        tensors = returned if isinstance(returned, tuple | list) else [returned]
        floats = [x for x in tensors if x is not None and x.is_floating_point()]
        results.extend(map(weakref.ref, floats))
        layouts.extend((x.shape, x.stride(), x.storage_offset()) for x in floats)
        counts.append(sum(result() is not None for result in results))

    def forward():
        for recorded in (results, layouts, counts):
            recorded.clear()
        with engine.driver.exclusive():
            engine.core.runner.dummy_run(StepKey(4, 1, False, sampler_level=None, graphed=False))
        return max(counts), layouts.copy()

    with small_llm(checkpoint("deepseek-v4"), compilation_config=3) as llm:
        engine = engine_of(llm)
        monkeypatch.setattr(program, "_store", recording)
        usual = forward()
        with engine.compiled.skipping_repeats():
            assert forward()[0] > usual[0]
            monkeypatch.setattr(program, "_MAX_KEPT_BYTES", 0)
        with engine.compiled.skipping_repeats():
            assert forward() == usual


@pytest.fixture
def weights_after_the_trace(monkeypatch):
    """A disk that gives no tensor until the model has been compiled."""
    tensors, compile_model = Checkpoint.tensors, phases.compile_base_model
    compiled = threading.Event()

    def late_tensors(*arguments):
        assert compiled.wait(60)
        yield from tensors(*arguments)

    monkeypatch.setattr(background, "_HEAD_START_SECONDS", 0)
    monkeypatch.setattr(Checkpoint, "tensors", late_tensors)
    monkeypatch.setattr(
        phases, "compile_base_model", lambda *x: (compile_model(*x), compiled.set())
    )


def with_weights(tmp_path, change):
    family, fields = VARIANTS["qwen3"]
    folder = save_checkpoint((family, fields | {"tie_word_embeddings": True}), tmp_path / "model")
    weights = change(load_file(folder / "model.safetensors"))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.usefixtures("without_inductor", "weights_after_the_trace")
@pytest.mark.parametrize("features", [{}, {"enable_lora": True, "enable_sleep_mode": True}])
def test_a_head_that_is_untied_as_it_loads_leaves_the_embedding_alone(tmp_path, features):
    def add_head(weights):
        return weights | {"lm_head.weight": weights["model.embed_tokens.weight"].flip(0)}

    folder = with_weights(tmp_path, add_head)
    for _ in ("cold", "warm"):
        with small_llm(folder, compilation_config=3, **features) as llm:
            assert_matches_transformers(llm, folder)


@pytest.mark.usefixtures("without_inductor", "weights_after_the_trace")
def test_a_fault_that_shows_after_the_trace_is_raised(tmp_path):
    folder = with_weights(tmp_path, lambda x: {k: x[k] for k in x if k != "model.norm.weight"})
    with pytest.raises(ValueError, match=r"lacks the weight norm\.weight"):
        small_llm(folder, compilation_config=3)


def test_an_error_leaves_no_thread_inside_torch(tiny, monkeypatch):
    tensors = Checkpoint.tensors

    def slow_tensors(*arguments):
        for tensor in tensors(*arguments):
            threading.Event().wait(0.2)
            yield tensor

    monkeypatch.setattr(background, "_HEAD_START_SECONDS", 0)
    monkeypatch.setattr(Checkpoint, "tensors", slow_tensors)
    monkeypatch.setattr(phases, "compile_base_model", lambda *_: int("x"))
    with pytest.raises(ValueError, match="invalid literal"):
        small_llm(tiny, compilation_config=3)
    assert "stepgraph weights" not in [thread.name for thread in threading.enumerate()]
