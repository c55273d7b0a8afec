import json

import pytest
import torch
import transformers

from stepgraph import PoolingParams
from tests.checkpoints import TEXT, reference_model
from tests.engines import DEVICE, engine_of
from tests.marks import slow
from tests.runtime.multimodal.checkpoints import rewrite
from tests.runtime.pooling.checkpoints import (
    PAIR_TEMPLATE,
    QUERIES,
    TEXTS,
    assert_close,
    encoded,
    pooling_llm,
    save_model,
    save_modules,
    save_stanford_colbert,
    scores,
    tokenizer_for,
)

PAIRS = list(zip(QUERIES, TEXTS, strict=True))
SHORT = [text[:40] for text in TEXTS]
AS_IN_VLLM = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


def cross_encoder(folder):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu")


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("bert", {}),
        slow("bert", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        slow("xlm-roberta", {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}),
        slow("qwen3", {}),
    ],
)
def test_a_cross_encoder_matches_sentence_transformers(tmp_path, family, fields):
    folder = save_model(family, tmp_path, "ForSequenceClassification", num_labels=1, **fields)
    theirs = cross_encoder(folder)
    with pooling_llm(folder) as llm:
        assert_close(scores(llm, QUERIES, TEXTS), theirs.predict(PAIRS))
        assert_close(scores(llm, "tide", TEXTS), theirs.predict([("tide", x) for x in TEXTS]))
        limits = PoolingParams(extra_kwargs={"max_tokens_per_query": 1, "max_tokens_per_doc": 2})
        if family == "bert":
            ours = scores(llm, "a b c", "d e f g", pooling_params=limits)
            assert_close(ours, theirs.predict([("a", "d e")]))


@pytest.mark.slow
def test_a_cross_encoder_that_has_the_files_of_an_embedding_model(tmp_path):
    """As when it was trained from one, and saved into a copy of its folder."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    save_modules(SentenceTransformer, "bert", tmp_path, lambda x: [Transformer(x), Pooling(64)])
    save_model("bert", tmp_path, "ForSequenceClassification", num_labels=1)
    with pooling_llm(tmp_path) as llm:
        assert_close(scores(llm, QUERIES, TEXTS), cross_encoder(tmp_path).predict(PAIRS))
    with pooling_llm(tmp_path, convert="embed") as llm:
        expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
        assert_close(encoded(llm, TEXTS, "embed"), expected)


@pytest.mark.parametrize("field", ["use_sep_token", slow("use_pad_token")])
def test_a_reranker_that_vllm_converted_joins_its_texts(tmp_path, field):
    save_model("qwen3", tmp_path, "ForSequenceClassification", num_labels=1, **{field: False})
    with pooling_llm(tmp_path) as llm:
        (output,) = llm.score("the ti", "de went out", use_tqdm=False)
        assert output.prompt_token_ids == llm.get_tokenizer().encode("the tide went out")


@pytest.mark.slow
def test_a_cross_encoder_of_modules(tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.sentence_transformer import modules

    def chain(bare):
        last = modules.Dense(40, 1, activation_function=None, module_output_name="scores")
        first = modules.Dense(128, 40, activation_function=torch.nn.GELU())
        pooling = modules.Pooling(64, ("cls", "mean"))
        return [modules.Transformer(bare), pooling, first, modules.LayerNorm(40), last]

    prompts = {"prompts": {"query": "find "}, "default_prompt_name": "query"}
    folder = save_modules(CrossEncoder, "modernbert", tmp_path, chain, **prompts)
    with pooling_llm(folder) as llm:
        with torch.inference_mode():
            engine_of(llm).task.dummy_run(None)  # only a GPU's start-up calls it
        assert_close(scores(llm, QUERIES, TEXTS), cross_encoder(folder).predict(PAIRS))


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """It has an LM head of its own, and a template for pairs."""
    folder = tmp_path_factory.mktemp("decoder")
    return save_model("qwen3", folder, "ForCausalLM", template=PAIR_TEMPLATE)


@pytest.fixture(scope="module")
def reranker(decoder):
    with pooling_llm(decoder, hf_overrides=AS_IN_VLLM) as llm:
        yield llm


@torch.no_grad()
def probability_of_yes(folder, token_ids):
    """As on the model card of Qwen3-Reranker."""
    labels = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["n", "y"])
    return reference_model(folder)(torch.tensor([token_ids])).logits[0, -1, labels].softmax(0)[1]


def test_a_decoder_reranks_with_vllms_overrides(reranker, decoder):
    own_tokenizer = reranker.get_tokenizer()
    outputs = reranker.score("the tide went out at four", SHORT, use_tqdm=False)
    for output, document in zip(outputs, SHORT, strict=True):
        text = f"<s>Judge this.\nQuery: the tide went out at four\nDocument: {document}</s>Verdict:"
        assert output.prompt_token_ids == own_tokenizer.encode(text, add_special_tokens=False)
        assert_close([output.outputs.score], [probability_of_yes(decoder, output.prompt_token_ids)])
    assert outputs[-1].num_cached_tokens

    written_out = reranker.score(
        "<s>Judge this.\nQuery: the tide went out at four\n",
        f"Document: {SHORT[1]}</s>Verdict:",
        use_tqdm=False,
    )
    assert written_out[0].prompt_token_ids == outputs[1].prompt_token_ids


def test_no_query_is_taken_for_a_template_that_starts_with_the_query(decoder, tmp_path):
    template = "{% for m in messages if m.role in ('query', 'document') %}{{ m.content }}\n"
    tokenizer_for("qwen3", template + "{% endfor %}Verdict:").save_pretrained(tmp_path)
    with pooling_llm(decoder, tokenizer=str(tmp_path), hf_overrides=AS_IN_VLLM) as llm:
        (output,) = llm.score("a boat", "tide", use_tqdm=False)
        assert llm.get_tokenizer().decode(output.prompt_token_ids) == "a boat\ntide\nVerdict:"


def test_truncation_keeps_the_template_and_cuts_the_longer_text(reranker):
    decode = reranker.get_tokenizer().decode
    queries = ["tide", TEXT * 999, TEXT, "🙂" * 99]
    documents = [TEXT * 999, "tide", TEXT, "日本 " * 99]
    outputs = reranker.score(queries, documents, truncate_prompt_tokens=80, use_tqdm=False)
    for output, query, document in zip(outputs, queries, documents, strict=True):
        assert 74 <= len(output.prompt_token_ids) <= 80
        text = decode(output.prompt_token_ids)
        assert text.startswith("<s>Judge this.\nQuery: ") and text.endswith("</s>Verdict:")
        kept_query, kept_document = text[22:-12].split("\nDocument: ")
        assert query.startswith(kept_query) and document.startswith(kept_document)
        assert min(len(kept_query), len(kept_document)) >= 3
    with pytest.raises(ValueError, match="no room for a pair's"):
        reranker.score("a", "b", truncate_prompt_tokens=9)


def test_a_call_has_its_own_template_and_variables(reranker):
    def text_of(**options):
        (output,) = reranker.score("a", "b", use_tqdm=False, **options)
        return reranker.get_tokenizer().decode(output.prompt_token_ids)

    params = PoolingParams(extra_kwargs={"chat_template_kwargs": {"instruction": "sort"}})
    assert "Task: sort\nQuery: a" in text_of(pooling_params=params)
    assert text_of(chat_template="{{ messages[1].content }}?{{ messages[0].content }}") == "<s>b?a"
    with pytest.raises(ValueError, match="would drop the text of a message with the role 'doc"):
        text_of(chat_template="{{ messages[0].content }}")


@pytest.mark.slow
def test_a_decoder_that_sentence_transformers_saved(decoder, tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    modules = [Transformer(str(decoder), transformer_task="text-generation"), LogitScore(40, 50)]
    prompts = {"prompts": {"query": "find it"}, "default_prompt_name": "query"}
    CrossEncoder(modules=modules, device="cpu", **prompts).save(str(tmp_path))
    documents = [*SHORT, TEXT]
    expected = cross_encoder(tmp_path).predict([("tide", x) for x in documents], batch_size=1)
    with pooling_llm(tmp_path, runner="pooling") as llm:
        assert_close(scores(llm, "tide", documents), expected)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [{"tensor_parallel_size": 2}, {"data_parallel_size": 2}])
def test_workers_rerank_alike(reranker, decoder, parallel):
    devices = [0, 0] if DEVICE == "cuda" else None
    overrides = AS_IN_VLLM | {"classifier_from_token": ["n", "</think>"]}  # in different shards
    with pooling_llm(decoder, hf_overrides=overrides) as llm:
        expected = scores(llm, QUERIES, TEXTS)
    with pooling_llm(decoder, hf_overrides=overrides, devices=devices, **parallel) as llm:
        assert_close(scores(llm, QUERIES, TEXTS), expected)


@pytest.mark.parametrize("similarity", ["cosine", *map(slow, ["dot", "euclidean", "manhattan"])])
def test_two_embeddings_are_compared_as_in_sentence_transformers(tmp_path, similarity):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    saving = {"prompts": {"query": "find ", "document": "text "}, "similarity_fn_name": similarity}
    chain = lambda bare: [Transformer(bare), Pooling(64)]  # noqa: E731
    folder = save_modules(SentenceTransformer, "mpnet", tmp_path, chain, **saving)
    theirs = SentenceTransformer(str(folder), device="cpu")
    queries, documents = theirs.encode_query(QUERIES), theirs.encode_document(TEXTS)
    with pooling_llm(folder) as llm:
        assert_close(scores(llm, QUERIES, TEXTS), theirs.similarity_pairwise(queries, documents))
        twice = theirs.similarity(queries[:1], documents)[0].tolist() * 2
        assert_close(scores(llm, QUERIES[0], TEXTS * 2), twice)
        assert scores(llm, "a", []) == []
        with pytest.raises(ValueError, match="2 queries for 6 documents"):
            llm.score(["a", "b"], TEXTS)
        with pytest.raises(ValueError, match="entry 1 of documents must be a text"):
            llm.score("a", ["b", None])
        with pytest.raises(ValueError, match=r"prompt 3: .* more than max_model_len"):
            llm.score("a", ["b", "b", "b", TEXT], use_tqdm=False)


def save_multi_vector_encoder(folder, family, **settings):
    from sentence_transformers import MultiVectorEncoder
    from sentence_transformers.base.modules import Dense, Normalize, Transformer
    from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask

    def chain(bare):
        on_tokens = {"module_input_name": "token_embeddings"}
        dense = Dense(64, 24, activation_function=None, **on_tokens)
        mask = MultiVectorMask([",", ".", "a"])
        return [Transformer(bare, **settings), dense, mask, Normalize(**on_tokens)]

    return save_modules(MultiVectorEncoder, family, folder, chain, prompts={"query": "q "})


def save_pylate(folder):
    save_multi_vector_encoder(folder, "modernbert")
    transformer, dense = json.loads((folder / "modules.json").read_text())[:2]
    modules = [transformer, dense | {"type": "pylate.models.Dense.Dense"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 11}))
    markers = {"query_prefix": "[unused0]", "document_prefix": "[unused1]"}
    lengths = {"query_length": 12, "document_length": 50}
    path = folder / "config_sentence_transformers.json"
    rewrite(path, model_type="ColBERT", prompts={}, **markers, **lengths)
    return folder


ATTENDED = {"strategy": "min", "length": 12, "attend": True}
COLBERTS = {
    "stanford": lambda folder: save_stanford_colbert(folder, query_maxlen=16, doc_maxlen=40),
    "pylate": save_pylate,
    "attended": lambda folder: save_multi_vector_encoder(folder, "bert", query_expansion=ATTENDED),
    "decoder": lambda folder: save_multi_vector_encoder(folder, "qwen3", document_length=30),
}


@pytest.mark.parametrize("name", ["stanford", *map(slow, list(COLBERTS)[1:])])
def test_late_interaction_matches_sentence_transformers(tmp_path, name):
    from sentence_transformers import MultiVectorEncoder

    folder = COLBERTS[name](tmp_path)
    theirs = MultiVectorEncoder(str(folder), device="cpu")
    queries = theirs.encode_query(QUERIES, batch_size=1)
    documents = theirs.encode_document(TEXTS, batch_size=1)
    with pooling_llm(folder, runner="pooling") as llm:
        assert_close(encoded(llm, QUERIES, "token_embed", prompt_name="query"), queries)
        assert_close(encoded(llm, TEXTS, "token_embed", prompt_name="document"), documents)
        assert_close(scores(llm, QUERIES, TEXTS), theirs.similarity_pairwise(queries, documents))
        with pytest.raises(ValueError, match="truncate_prompt_tokens must be an integer"):
            scores(llm, "a", "b", truncate_prompt_tokens="64")
