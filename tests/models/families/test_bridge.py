"""Dense decoders that run on transformers' own code, and those that must not."""

import json

import pytest

from tests.checkpoints import logprob_errors, save_checkpoint
from tests.engines import greedy, prompts_of, run, run_python, small_llm, tokens_of

SMALL = {"intermediate_size": 96, "num_key_value_heads": 2, "pad_token_id": None}


def explained(llm, capsys, name):
    llm.explain()
    return next(x for x in capsys.readouterr().out.splitlines() if x.split()[:1] == [name])


def test_it_is_chosen_where_we_have_no_class_and_can_be_asked_for(checkpoint, llm, tiny, capsys):
    with small_llm(checkpoint("phi3")) as bridged:
        assert "transformers (stepgraph has no class" in explained(bridged, capsys, "model_impl")
    assert "stepgraph (stepgraph has a class" in explained(llm, capsys, "model_impl")
    arguments = prompts_of(5, 90), greedy()
    with small_llm(tiny, model_impl="transformers") as bridged:
        assert tokens_of(run(bridged, *arguments)) == tokens_of(run(llm, *arguments))
    with pytest.raises(ValueError, match="'Phi3ForCausalLM' is not supported with model_impl"):
        small_llm(checkpoint("phi3"), model_impl="stepgraph")


@pytest.mark.slow
def test_a_warm_start_in_another_process_traces_nothing(checkpoint, tmp_path):
    """On a CPU, Inductor probes for vector instructions here, as it does for users."""
    code = """
        import sys
        from stepgraph import compilation_counter
        from tests.engines import small_llm
        config = {"cache_dir": sys.argv[2]}
        small_llm(sys.argv[1], compilation_config=config, skip_tokenizer_init=True)
        print(compilation_counter.num_graphs_seen)
    """
    start = code, checkpoint("olmo2"), tmp_path
    assert [int(run_python(*start, TORCHINDUCTOR_VEC_ISA_OK=None)[0]) for _ in range(2)] == [1, 0]


def largest_error(folder):
    with small_llm(folder, model_impl="transformers") as llm:
        outputs = run(llm, prompts_of(5, 100), greedy(3, logprobs=1, prompt_logprobs=0))
    return max(logprob_errors(folder, output).max() for output in outputs)


def test_mistrals_layer_types_apply(tmp_path):
    layer_types = ["full_attention", "sliding_attention", "full_attention"]
    folder = save_checkpoint("mistral", tmp_path)
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"layer_types": layer_types}))
    assert largest_error(folder) < 1e-3


def test_queries_that_scale_with_their_position_go_by_their_own_sequence(tmp_path):
    rope = {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 8.0,
        "original_max_position_embeddings": 32,
        "llama_4_scaling_beta": 0.5,
    }
    fields = SMALL | {"head_dim": 16, "rope_parameters": rope}
    assert largest_error(save_checkpoint(("ministral3", fields), tmp_path)) < 1e-3


@pytest.mark.parametrize("family", ["stablelm", "persimmon"])
def test_families_with_partial_rope(tmp_path, family):
    assert largest_error(save_checkpoint((family, SMALL), tmp_path)) < 1e-3


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("bloom", {}, "does not use transformers' attention interface"),
        ("olmoe", SMALL | {"num_experts": 4, "num_experts_per_tok": 2}, "has experts"),
        ("roberta", {"is_decoder": True, "tie_word_embeddings": False}, "count from 0"),
        ("diffllama", SMALL, "attends more than once|attention interface"),  # by version
        ("electra", {"intermediate_size": 96, "is_decoder": False}, "not causal|mask"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(tmp_path, family, fields, reason):
    with pytest.raises(ValueError, match=f"cannot run through transformers' code: .*({reason})"):
        small_llm(save_checkpoint((family, fields), tmp_path))


@pytest.mark.parametrize(
    ("part", "change", "reason"),
    [
        ("Olmo2MLP", lambda y: y + y.cumsum(1), "mixes tokens outside attention"),
        ("Olmo2ForCausalLM", lambda y: type(y)(logits=y.logits.tanh()), "changes its logits"),
        (
            "Olmo2ForCausalLM",
            lambda y: type(y)(logits=y.logits.clamp(max=30)),
            "changes its logits",
        ),
    ],
)
def test_code_that_would_run_wrongly_is_detected(checkpoint, monkeypatch, part, change, reason):
    from transformers.models.olmo2 import modeling_olmo2

    folder, module_class = checkpoint("olmo2"), getattr(modeling_olmo2, part)
    forward = module_class.forward
    monkeypatch.setattr(
        module_class, "forward", lambda *args, **kwargs: change(forward(*args, **kwargs))
    )
    with pytest.raises(ValueError, match=reason):
        small_llm(folder)
