"""Models that take images, and models that make embeddings."""

import concurrent.futures
import functools
import http.server
import threading

import numpy as np
import pytest

from tests.engines import greedy, small_llm
from tests.runtime.multimodal.checkpoints import picture, save_embedder, save_vision
from tests.runtime.multimodal.qwen_vl import save_qwen_vl
from tests.runtime.multimodal.test_images import data_url
from tests.server.servers import GREEDY, PROMPT, serving, wait_until

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return save_vision("llava", tmp_path_factory.mktemp("llava"))


@pytest.fixture
def images(tmp_path):
    """A folder with an image and a link to another outside it, a server for it, and its log."""
    folder = tmp_path / "images"
    (folder / "inner").mkdir(parents=True)
    for path in (folder / "a.png", tmp_path / "private.png"):
        picture().save(path)
    (folder / "link.png").symlink_to(tmp_path / "private.png")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as host:
        threading.Thread(target=host.serve_forever).start()
        yield folder, f"http://127.0.0.1:{host.server_port}", requests
        host.shutdown()


def about(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": PROMPT}]
    return [{"role": "user", "content": parts}]


def answer(server, url):
    return server.post(CHAT, messages=about(url), **GREEDY)["choices"][0]["message"]["content"]


def test_by_default_an_image_is_only_a_data_url(llava, images):
    folder, url, requests = images
    with small_llm(llava) as llm:
        (expected,) = llm.chat(about(data_url(picture())), greedy(), use_tqdm=False)
    with serving(llava) as server:
        assert answer(server, data_url(picture())) == expected.outputs[0].text
        file = folder / "a.png"
        for bad in (str(file), file.as_uri(), f"{url}/a.png", "data:,a", "data", [str(file)], None):
            assert server.refusal(CHAT, messages=about(bad))["param"] == "messages"
        for part in ({"type": "image", "path": str(file)}, {"image": str(file)}):
            server.refusal(CHAT, messages=[{"role": "user", "content": [part]}])
    assert not requests


def test_processor_settings_and_a_corrupt_image_concern_one_request(tmp_path):
    folder, messages = save_qwen_vl("qwen3_vl", tmp_path), about(data_url(picture()))
    settings = [None, {"max_pixels": 1024}]
    with small_llm(folder) as llm:
        expected = [llm.chat(messages, greedy(), False, mm_processor_kwargs=x)[0] for x in settings]
    with serving(folder) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        replies = [
            pool.submit(server.post, CHAT, messages=messages, mm_processor_kwargs=x, **GREEDY)
            for x in settings
        ]
        truncated = about(data_url(picture())[:402])
        assert "truncated" in server.refusal(CHAT, messages=truncated)["message"]
        refusal = server.refusal(CHAT, messages=messages, mm_processor_kwargs={"max_pixel": 9})
        assert "max_pixels" in refusal["message"]
        for reply, output in zip(replies, expected, strict=True):
            assert reply.result()["usage"]["prompt_tokens"] == len(output.prompt_token_ids)
            assert reply.result()["choices"][0]["message"]["content"] == output.outputs[0].text


def test_flags_allow_one_folder_and_one_host(llava, images):
    folder, url, requests = images
    flags = ["--allowed-local-media-path", folder, "--allowed-media-domains", "127.0.0.1"]
    with serving(llava, *flags) as server:
        good = [data_url(picture()), (folder / "a.png").as_uri(), f"{url}/a.png"]
        assert len({answer(server, each) for each in good}) == 1
        for bad, cause in [
            (f"{folder.as_uri()}/../private.png", "outside"),
            (f"{folder.as_uri()}/link.png", "outside"),
            (f"{url.replace('127.0.0.1', 'localhost')}/a.png", "--allowed-media-domains"),
            (f"{url}/inner", "301"),
            (f"{url}/missing.png", "404"),
        ]:
            assert cause in server.refusal(CHAT, messages=about(bad))["message"]
    assert requests == ["/a.png", "/inner", "/missing.png"]


def test_embeddings_in_both_encodings(tmp_path):
    folder = save_embedder("bert", tmp_path)
    texts = [PROMPT, "On market days", PROMPT * 3]
    with small_llm(folder, runner="pooling", max_model_len=64) as llm:
        expected = llm.embed(texts, use_tqdm=False)
    vectors = [output.outputs.data for output in expected]
    ids = [output.prompt_token_ids for output in expected]

    with serving(folder, "--runner", "pooling", "--max-model-len", 64) as server:
        create = functools.partial(server.openai.embeddings.create, model="tiny")
        for reply in (create(input=texts), create(input=ids, encoding_format="float")):
            np.testing.assert_allclose([x.embedding for x in reply.data], vectors, atol=1e-5)
            assert reply.usage.prompt_tokens == sum(map(len, ids))
        assert len(create(input=PROMPT, dimensions=8).data[0].embedding) == 8
        assert server.refusal("/v1/embeddings", input=PROMPT * 50)["param"] == "input"
        cut = server.post("/v1/embeddings", input=PROMPT * 50, truncate_prompt_tokens=-1)
        assert cut["usage"]["total_tokens"] == 64
        assert "/v1/embeddings" in server.refusal("/v1/completions", prompt=PROMPT)["message"]


def test_an_embedding_that_is_aborted_gets_a_503(tmp_path):
    flags = ["--runner", "pooling", "--max-model-len", 64, "--dev-mode"]
    with serving(save_embedder("bert", tmp_path), *flags) as server:
        server.http.post("/pause")  # the request waits, and a later pause aborts it
        with concurrent.futures.ThreadPoolExecutor() as threads:
            refused = threads.submit(server.refusal, "/v1/embeddings", 503, input=PROMPT)
            wait_until(lambda: server.http.post("/pause").is_success and refused.done())
        assert "paused" in refused.result()["message"]
