"""Every mode gives eager's results, and the counters say exactly what it took."""

import pytest
import torch

from stepgraph import CUDAGraphMode, compilation_counter
from tests.checkpoints import logprob_errors
from tests.engines import DEVICE, graphs_of, greedy, prompts_of, run, sampled, small_llm
from tests.marks import slow

SIZES = [1, 4, 16]
LAYERS = 3
COUNTS = {
    0: {},
    1: {"stock_torch_compile_count": 1},
    2: {
        "num_models_seen": 1,
        "num_graphs_seen": 1,
        "num_piecewise_graphs_seen": 1,
        "num_piecewise_capturable_graphs_seen": 1,
        "num_backend_compilations": 1,
        "num_inductor_compiles": 1,
        "num_compiled_artifacts_saved": 1,
    },
    3: {
        "num_models_seen": 1,
        "num_graphs_seen": 1,
        "num_piecewise_graphs_seen": 2 * LAYERS + 1,
        "num_piecewise_capturable_graphs_seen": LAYERS + 1,
        "num_backend_compilations": LAYERS + 1,
        "num_inductor_compiles": 3,
        "num_compiled_artifacts_saved": 3,
    },
}
NOTHING = dict.fromkeys(vars(compilation_counter), 0)


def assert_right_around_each_size(llm, folder):
    """Prefills of 1 to 17 tokens and decodes of 1 to 5 rows."""
    batches = [[length] for length in (1, 2, 3, 4, 5, 15, 16, 17)] + [[2] * n for n in (3, 4, 5)]
    for seed, lengths in enumerate(batches):
        for output in run(llm, prompts_of(*lengths, seed=seed), greedy(3, logprobs=2)):
            assert logprob_errors(folder, output).max() < 1e-3, lengths


@pytest.mark.parametrize("mode", [0, slow(1), 2, 3])
def test_each_compilation_mode(tiny, tmp_path, mode):
    config = {"mode": mode, "cudagraph_capture_sizes": SIZES, "cache_dir": tmp_path}
    with compilation_counter.expect(**NOTHING | COUNTS[mode]):
        llm = small_llm(tiny, compilation_config=config | {"cudagraph_mode": "NONE"})
        assert_right_around_each_size(llm, tiny)
    llm.close()


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", list(CUDAGraphMode)[1:], ids=lambda mode: mode.name)
@pytest.mark.parametrize("mode", COUNTS)
def test_each_compilation_mode_with_each_graph_mode(tiny, mode, graphs):
    config = {"mode": mode, "cudagraph_capture_sizes": SIZES, "cudagraph_mode": graphs}
    with small_llm(tiny, compilation_config=config) as llm:
        assert_right_around_each_size(llm, tiny)
        assert graphs_of(llm)


@pytest.mark.parametrize(("model", "pieces"), [("one_layer", 2), slow("tiny", 3)])
def test_compile_sizes_add_a_copy_of_each_piece(request, tmp_path, model, pieces):
    folder = request.getfixturevalue(model)
    config = {"compile_sizes": [1], "cudagraph_capture_sizes": SIZES, "cache_dir": tmp_path}
    for counter in ("num_inductor_compiles", "num_compiled_artifacts_loaded"):
        with compilation_counter.expect(**{counter: 2 * pieces}):
            llm = small_llm(folder, compilation_config=config)
        with llm:
            assert_right_around_each_size(llm, folder)


@pytest.mark.usefixtures("without_inductor")
def test_without_splitting_ops_the_model_is_one_piece(tiny, tmp_path):
    config = {"splitting_ops": [], "cache_dir": tmp_path}
    with compilation_counter.expect(num_piecewise_graphs_seen=1):
        llm = small_llm(tiny, compilation_config=config)
    with llm:
        assert_right_around_each_size(llm, tiny)


@pytest.mark.parametrize(("name", "mode"), [slow("qwen3", 3), ("mistral", 0)])
def test_flex_attention(checkpoint, name, mode, monkeypatch):
    monkeypatch.setattr("stepgraph.kernels.attention.flex._GATHERED_TOKENS", 300)
    config = {"mode": mode, "cudagraph_capture_sizes": SIZES}
    with small_llm(checkpoint(name), attention_backend="flex", compilation_config=config) as llm:
        outputs = run(llm, prompts_of(1, 200, 7, 150, 33), greedy(6, logprobs=2, prompt_logprobs=0))
        captured_graphs = graphs_of(llm)
        segments = {x.num_segments for key, x in captured_graphs.items() if key.num_tokens}
        assert segments == ({LAYERS + 1} if DEVICE == "cuda" else set())
    assert max(logprob_errors(checkpoint(name), output).max() for output in outputs) < 1e-3


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ({"enforce_eager": True}, {"mode": 3}, "cannot work: enforce_eager"),
        ({"enforce_eager": True}, {"cudagraph_mode": "FULL"}, "cannot work: enforce_eager"),
        ({"attention_backend": "flex"}, {"cudagraph_mode": "FULL"}, "FULL cannot work"),
        ({}, {"mode": 1, "compile_sizes": [4]}, "compile_sizes has no effect"),
        ({}, {"mode": 7}, "mode must be one of"),
        ({}, {"splitting_ops": ["no::such"]}, "a registered 'namespace::name'"),
        ({}, {"pass_config": {"fuse": True}}, "pass_config has no 'fuse'"),
        ({}, {"inductor_compile_config": {"max_autotun": True}}, "'max_autotune'"),
        ({}, {"cudagraph_capture_sizes": [4], "max_cudagraph_capture_size": 8}, "the largest"),
    ],
)
def test_a_forced_choice_that_cannot_work_gives_its_reason(tiny, arguments, config, message):
    with pytest.raises(ValueError, match=message):
        small_llm(tiny, compilation_config=config, **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("graphs", "segments"), [("FULL", 1), ("PIECEWISE", LAYERS + 1)])
def test_graphs_are_captured_when_first_needed(tiny, graphs, segments):
    config = {"mode": 3, "cudagraph_mode": graphs, "cudagraph_capture_sizes": SIZES}
    with compilation_counter.expect(num_cudagraph_captured=0):
        llm = small_llm(tiny, compilation_config=config)
    # A prefill is a forward and a sampler. A decode step is one graph, but for its breaks.
    for triggers, captured in ((3, 2 * segments + 1), (0, 0)):
        counts = {"num_gpu_runner_capture_triggers": triggers, "num_cudagraph_captured": captured}
        with compilation_counter.expect(**counts):
            run(llm, prompts_of(9), greedy(5))
    llm.close()


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", ["FULL", "FULL_DECODE_ONLY", "NONE"])
def test_after_warmup_nothing_compiles_or_captures(tiny, monkeypatch, graphs):
    from triton import knobs

    config = {"mode": 3, "max_cudagraph_capture_size": 4, "cudagraph_mode": graphs}
    block_size = 3 + CUDAGraphMode[graphs].value  # so that no test before has compiled attention
    with small_llm(tiny, dtype="float16", block_size=block_size, compilation_config=config) as llm:
        with compilation_counter.expect(num_gpu_runner_capture_triggers=int(graphs != "NONE")):
            llm.warmup()
            llm.warmup()
        compiled = []
        monkeypatch.setattr(
            knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"])
        )
        mixes = [
            greedy(5, prompt_logprobs=3),
            sampled(9, top_p=0.5, logprobs=7, repetition_penalty=2, min_tokens=2),
            sampled(7, structured_outputs={"regex": "[a-z]+"}),
            sampled(3, prompt_logprobs=0),
        ]
        with compilation_counter.expect(**NOTHING):
            for count in (1, 2, 5):
                run(llm, prompts_of(*[1, 23, 150, 64] * count, seed=count), mixes * count)
        torch.cuda.synchronize()
    assert not compiled


@pytest.mark.slow
def test_after_warmup_stock_compile_does_not_recompile(one_layer):
    config = {"mode": 1, "cudagraph_mode": "NONE"}
    with (
        compilation_counter.expect(**NOTHING | COUNTS[1]),
        small_llm(one_layer, compilation_config=config) as llm,
    ):
        llm.warmup()
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_right_around_each_size(llm, one_layer)


def test_expect_names_the_counter_that_moved():
    with (
        pytest.raises(AssertionError, match="num_graphs_seen moved by 0, not 1"),
        compilation_counter.expect(num_graphs_seen=1),
    ):
        pass
