"""The routes of pooling models, beside the same models offline."""

import base64

import numpy as np
import pytest

from stepgraph import PoolingParams
from tests.checkpoints import TEMPLATE, TEXT
from tests.runtime.multimodal.checkpoints import save_embedder
from tests.runtime.pooling.checkpoints import (
    PAIR_TEMPLATE,
    QUERIES,
    TEXTS,
    assert_close,
    encoded,
    pooling_llm,
    save_model,
    scores,
)
from tests.server.servers import QUESTION, serving

pytestmark = pytest.mark.slow

CUT = {"truncate_prompt_tokens": 100}


def column(response, key):
    return [item[key] for item in response["data"]]


def test_a_cross_encoder_scores_and_reranks(tmp_path):
    folder = save_model("bert", tmp_path, "ForSequenceClassification", num_labels=1)
    with pooling_llm(folder) as llm:
        pairwise = scores(llm, QUERIES, TEXTS)
        outputs = llm.score("tide", TEXTS, use_tqdm=False, **CUT)
    expected = [output.outputs.score for output in outputs]
    best = np.argsort(expected)[::-1][:3].tolist()
    with serving(folder, key="secret") as server:
        for path, first, second in [
            ("/score", "text_1", "text_2"),
            ("/v1/score", "queries", "items"),
        ]:
            response = server.post(path, **{first: QUERIES, second: TEXTS}, **CUT)
            assert_close(column(response, "score"), pairwise)
        for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
            response = server.post(
                path, model="tiny", query="tide", documents=TEXTS, top_n=3, **CUT
            )
            assert [x["index"] for x in response["results"]] == best
            assert [x["document"]["text"] for x in response["results"]] == [TEXTS[i] for i in best]
            assert_close(
                [x["relevance_score"] for x in response["results"]], np.take(expected, best)
            )
            assert response["usage"]["total_tokens"] == sum(
                len(x.prompt_token_ids) for x in outputs
            )
        short = server.post(
            "/rerank", query="a", documents=[{"text": TEXT * 9}], max_tokens_per_doc=7
        )
        assert short["usage"]["total_tokens"] == 11

        pair = {"query": "a", "documents": ["b"]}
        refusals = {
            "documents is empty": pair | {"documents": []},
            "an entry of documents": pair | {"documents": [{"image": "a"}]},
            "more than max_model_len": pair | {"documents": ["b", TEXT * 9]},
            "top_n must be": pair | {"top_n": -1},
            "needs a chat_template": pair | {"instruction": "sort"},
            "and no template": pair | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        }
        for message, body in refusals.items():
            assert message in server.refusal("/rerank", **body)["message"]
        assert "2 queries" in server.refusal("/score", text_1=["a", "b"], text_2=TEXTS)["message"]
        assert "exactly one of" in server.refusal("/score", text_1="a")["message"]
        assert "no task 'embed'" in server.refusal("/v1/embeddings", input="a")["message"]
        server.refusal("/rerank", 404, model="another", **pair)
        assert (
            server.http.post("/rerank", json=pair, headers={"authorization": ""}).status_code == 401
        )
        assert server.post("/rerank", **pair)["results"][0]["index"] == 0


def test_a_decoder_classifies_texts_tokens_and_conversations(tmp_path):
    labels = {"id2label": {0: "calm", 1: "rough"}}
    folder = save_model("qwen3", tmp_path, "ForSequenceClassification", template=TEMPLATE, **labels)
    with pooling_llm(folder) as llm:
        expected = [x.outputs for x in llm.classify(TEXTS, use_tqdm=False, **CUT)]
        by_token = encoded(llm, TEXTS, "token_classify", PoolingParams(use_activation=False))
        chat = llm.get_tokenizer().apply_chat_template(QUESTION)["input_ids"]
        of_chat = encoded(llm, chat, "classify")
        opens_answer = {"add_generation_prompt": True}
        opened = llm.get_tokenizer().apply_chat_template(QUESTION, **opens_answer)["input_ids"]
    with serving(folder) as server:
        response = server.post("/classify", input=TEXTS, **CUT)
        assert_close(column(response, "probs"), [x.probs for x in expected])
        assert column(response, "label") == [x.label for x in expected]
        assert column(response, "num_classes") == [2] * len(TEXTS)
        assert_close(column(server.post("/pooling", messages=QUESTION), "data"), of_chat)
        for option in (opens_answer, {"chat_template_kwargs": opens_answer}):
            usage = server.post("/pooling", messages=QUESTION, **option)["usage"]
            assert usage["prompt_tokens"] == len(opened) > len(chat)

        body = {"input": TEXTS, "task": "token_classify", "use_activation": False, **CUT}
        assert_close(column(server.post("/pooling", **body), "data"), by_token)
        packed = column(server.post("/pooling", encoding_format="base64", **body), "data")
        arrays = [np.frombuffer(base64.b64decode(x), np.float32).reshape(-1, 2) for x in packed]
        assert_close(arrays, by_token)

        assert server.refusal("/pooling", input="a", task="plugin")["param"] == "task"
        assert server.refusal("/classify")["param"] == "input"
        hidden = {"messages": QUESTION, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}
        assert "--trust-request-chat-template" in server.refusal("/classify", **hidden)["message"]


def test_a_decoder_reranks_with_a_template_and_an_instruction(tmp_path):
    folder = save_model("qwen3", tmp_path, "ForSequenceClassification", num_labels=1)
    params = PoolingParams(extra_kwargs={"chat_template_kwargs": {"instruction": "sort"}})
    with pooling_llm(folder) as llm:
        expected = scores(llm, "tide", TEXTS, pooling_params=params, chat_template=PAIR_TEMPLATE)
    with serving(folder, "--chat-template", PAIR_TEMPLATE) as server:
        response = server.post("/score", queries="tide", documents=TEXTS, instruction="sort", **CUT)
    assert_close(column(response, "score"), expected)


def test_an_embedding_model_scores_and_has_named_prompts(tmp_path):
    folder = save_embedder("bert", tmp_path, prompts={"query": "Find: "})
    with pooling_llm(folder) as llm:
        expected = scores(llm, "tide", TEXTS)
        query = encoded(llm, "tide", "embed", prompt_name="query")
    with serving(folder) as server:
        assert_close(
            column(server.post("/score", data_1="tide", data_2=TEXTS, **CUT), "score"), expected
        )
        create = server.openai.embeddings.create
        response = create(model="tiny", input="tide", extra_body={"prompt_name": "query"})
        assert_close([response.data[0].embedding], query)
        too_long = server.refusal("/rerank", query="a", documents=["b", "b", "b", TEXT * 9])
        assert "prompt 3" in too_long["message"]
        assert "no task 'classify'" in server.refusal("/classify", input="a")["message"]
