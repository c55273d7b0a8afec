"""lm-eval, with our model and with its own."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from stepgraph import SamplingParams
from tests.checkpoints import BOS, TEMPLATE, TEXT, save_checkpoint
from tests.engines import complete, small_llm
from tests.runtime.multimodal.checkpoints import rewrite

pytestmark = pytest.mark.slow
lm_eval = pytest.importorskip("lm_eval")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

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
    arguments |= {"pretrained": SMOLLM, "dtype": "float32"}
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
    theirs = responses("hf", {"max_length": 256}, data)
    assert ours["generate_until"] == theirs["generate_until"]
    assert ours["loglikelihood_rolling"] == pytest.approx(theirs["loglikelihood_rolling"], abs=0.01)
    for got, wanted in zip(ours["multiple_choice"], theirs["multiple_choice"], strict=True):
        assert got == (pytest.approx(wanted[0], abs=1e-3), wanted[1])


@contextlib.contextmanager
def both_models(folder, **arguments):
    from lm_eval.models.huggingface import HFLM

    from stepgraph.lm_eval import StepgraphLM

    arguments |= {"dtype": "float32"}
    ours = StepgraphLM(str(folder), compilation_config=0, max_num_seqs=8, **arguments)
    with ours.llm:
        yield ours, HFLM(str(folder), device="cpu", **arguments)


def requests(*arguments):
    return [SimpleNamespace(args=args, task_name=None) for args in arguments]


def assert_same_scores(ours, theirs, pairs):
    scores = ours.loglikelihood(requests(*pairs))
    for got, wanted in zip(scores, theirs.loglikelihood(requests(*pairs)), strict=True):
        assert got == (pytest.approx(wanted[0], abs=2e-3), wanted[1])


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """Its 64 positions are learned, so there is none to spare."""
    return save_checkpoint(("gpt2", {"max_position_embeddings": 64}), tmp_path_factory.mktemp("s"))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"max_length": 30},
        {"add_bos_token": False},
        {"add_bos_token": True},
        {"prefix_token_id": 40},
    ],
    ids=str,
)
def test_each_argument_gives_the_hf_models_results(short, arguments):
    with both_models(short, **arguments) as (ours, theirs):
        ids = ours.tok_encode(TEXT)
        pairs = [("", "The tide"), ("<s>The tide ", "went"), ("Ferry", "'s bell"), (TEXT, "Tar")]
        pairs.append((ours.tokenizer.decode(40) + " tide", " went"))
        assert_same_scores(ours, theirs, pairs)
        for total in (63, 64, 65, 66):
            scored = [(None, ids[: total - 4], ids[total - 4 : total])]
            ((wanted, _),) = theirs._loglikelihood_tokens(scored)
            assert ours._loglikelihood_tokens(scored)[0][0] == pytest.approx(wanted, abs=2e-3)

        documents = requests((TEXT,), ("Tar",))
        wanted = theirs.loglikelihood_rolling(documents)
        assert ours.loglikelihood_rolling(documents) == pytest.approx(wanted, abs=1e-2)

        gen_kwargs = [
            {"until": [], "max_gen_toks": 12},
            {"until": ["e", "a"], "max_new_tokens": 20},
            {"until": "t", "max_gen_toks": 12, "repetition_penalty": 2.0, "num_beams": 1},
            {"max_gen_toks": 9, "do_sample": True, "temperature": 0.7, "top_k": 1},
            {"max_gen_toks": 9, "max_length": 28 if "max_length" in arguments else 60},
        ]
        asked = requests(*((text, x) for text in (TEXT, "<s>The tide") for x in gen_kwargs))
        assert ours.generate_until(asked) == theirs.generate_until(asked)


def test_the_checkpoints_generation_config_counts_as_for_the_hf_model(tmp_path):
    folder = save_checkpoint("llama", tmp_path)
    stated = {"repetition_penalty": 3.0, "max_new_tokens": 15, "do_sample": True, "top_p": 0.9}
    (folder / "generation_config.json").write_text(json.dumps(stated))
    asked = requests((TEXT, {"max_gen_toks": 9}), (TEXT, {"max_gen_toks": 30}))
    with both_models(folder) as (ours, theirs):
        assert ours.generate_until(asked) == theirs.generate_until(asked)


def test_until_stops_at_a_special_token(tmp_path):
    folder = save_checkpoint("llama", tmp_path)
    few = {"suppress_tokens": [token for token in range(1, 517) if token not in (70, 71)]}
    (folder / "generation_config.json").write_text(json.dumps(few | {"repetition_penalty": 50.0}))
    contexts = ["tide", "went out", "at four"]
    stopped = requests(*((text, {"until": ["<s>"], "max_gen_toks": 30}) for text in contexts))
    free = requests(*((text, {"max_gen_toks": 30}) for text in contexts))
    with both_models(folder, add_bos_token=False) as (ours, theirs):
        assert ours.tokenizer.decode(BOS) == "<s>"
        assert ours.generate_until(stopped) == theirs.generate_until(stopped)
        assert ours.generate_until(stopped) != ours.generate_until(free)


def test_chat_templates(short):
    template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        "{{ style }} {{ enable_thinking }} " + TEMPLATE
    )
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Tide?"}]
    arguments = {"chat_template_args": {"style": "terse"}, "enable_thinking": False}
    with both_models(short, **arguments) as (ours, theirs):
        ours.tokenizer.chat_template = theirs.tokenizer.chat_template = template
        for add_generation_prompt in (True, False):
            text = ours.apply_chat_template(chat, add_generation_prompt)
            assert text == theirs.apply_chat_template(chat, add_generation_prompt)
            assert text.startswith("terse False")


@pytest.mark.parametrize("as_id", [False, True])
def test_thinking_and_max_gen_toks_of_the_whole_context_follow_the_vllm_model(llm, as_id):
    """That model needs vLLM, so its steps are taken here, with the harness's own functions."""
    from lm_eval.models.utils import maybe_truncate, postprocess_generated_text

    from stepgraph.lm_eval import StepgraphLM

    tokenizer = llm.get_tokenizer()
    ids, max_tokens = maybe_truncate(tokenizer.encode(TEXT), 256, llm.max_model_len)
    params = SamplingParams(temperature=0, max_tokens=max_tokens, skip_special_tokens=False)
    completion = complete(llm, {"prompt_token_ids": ids}, params)
    texts = {token: tokenizer.decode(token) for token in completion.token_ids[5:]}
    end_id = next(token for token, text in texts.items() if text.isalpha() and len(text) > 1)
    until = [completion.text[0]]
    wanted = postprocess_generated_text(completion.text, until, texts[end_id])

    model = StepgraphLM(llm, think_end_token=end_id if as_id else texts[end_id])
    asked = requests((TEXT, {"until": until, "max_gen_toks": 256}))
    assert wanted and model.generate_until(asked) == [wanted]


def test_a_tokenizer_class_that_garbles_text_is_not_used(tmp_path):
    from tokenizers import Tokenizer

    from stepgraph.lm_eval import StepgraphLM

    folder = save_checkpoint("llama", tmp_path)
    rewrite(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    with small_llm(folder) as llm:
        ids = StepgraphLM(llm, add_bos_token=True).tok_encode(TEXT)
    assert ids == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids


def test_other_arguments_are_refused_by_name(short, llm):
    from stepgraph.lm_eval import StepgraphLM

    for name, value in (("peft", "adapter"), ("truncation", True), ("prefix_token_id", -1)):
        with pytest.raises((TypeError, ValueError), match=name):
            StepgraphLM(str(short), compilation_config=0, **{name: value})
    with pytest.raises(ValueError, match="dtype cannot change"):
        StepgraphLM(llm, dtype="float16")


@pytest.mark.network
def test_add_bos_token_and_a_special_stop_with_smollm2():
    with both_models(SMOLLM, add_bos_token=True, max_length=128) as (ours, theirs):
        assert ours.tok_encode("Paris")[0] == ours.tokenizer.bos_token_id
        assert_same_scores(
            ours, theirs, [("The capital of France is", " Paris"), ("Steps:", "\n\n1.")]
        )
        context = "<|im_start|>user\nHi<|im_end|>"
        stopped = requests((context, {"until": ["<|im_start|>"], "max_gen_toks": 8}))
        free = requests((context, {"max_gen_toks": 8}))
        assert ours.generate_until(stopped) == theirs.generate_until(stopped)
        assert ours.generate_until(stopped) != ours.generate_until(free)
