"""lm-eval, with our model and with its own."""

import json

import pytest

from tests.checkpoints import TEXT

lm_eval = pytest.importorskip("lm_eval")

DOCUMENTS = [
    {"question": "The capital of France is", "choices": ["Paris", "a large dog"], "label": 0},
    {"question": "Two plus two equals", "choices": ["seven", "four"], "label": 1},
    {"question": TEXT.strip() + " Children sold", "choices": ["crabs.", "the weather"], "label": 0},
]
KINDS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "label"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "question"},
    "generate_until": {
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 10, "do_sample": False},
    },
}


def responses(model, arguments, data):
    files = {"data_files": {"test": str(data)}, "cache_dir": str(data.parent)}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    tasks = [
        {"task": kind, "output_type": kind, "doc_to_text": "question"} | common | fields
        for kind, fields in KINDS.items()
    ]
    arguments |= {"pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "float32"}
    results = lm_eval.simple_evaluate(
        model, arguments, tasks, device="cpu", bootstrap_iters=0,
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
    )  # fmt: skip
    return {
        kind: [answer for sample in samples for answer in sample["filtered_resps"]]
        for kind, samples in results["samples"].items()
    }


@pytest.mark.network
def test_the_same_likelihoods_and_answers_as_the_hf_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import lm_eval.tasks  # noqa: F401

    import stepgraph.lm_eval  # noqa: F401

    data = tmp_path / "task.jsonl"
    data.write_text("\n".join(map(json.dumps, DOCUMENTS)))
    ours = responses("stepgraph", {"enforce_eager": True, "max_model_len": 256}, data)
    theirs = responses("hf", {"max_length": 254}, data)
    assert ours["generate_until"] == theirs["generate_until"]
    assert ours["loglikelihood_rolling"] == pytest.approx(theirs["loglikelihood_rolling"], abs=0.01)
    for got, wanted in zip(ours["multiple_choice"], theirs["multiple_choice"], strict=True):
        assert got == (pytest.approx(wanted[0], abs=1e-3), wanted[1])
