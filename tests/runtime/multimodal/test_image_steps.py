"""What runs when: threads ahead of the loop, and the tower's batches within a step's budget."""

import io
import itertools
import random
import threading
import time
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from stepgraph.runtime.multimodal.images import pixel_queue
from stepgraph.runtime.multimodal.images.encoder import ImageEncoder
from stepgraph.runtime.multimodal.images.features import ImageFeatures
from stepgraph.runtime.multimodal.images.qwen_processor import QwenProcessor
from stepgraph.runtime.multimodal.images.reader import ImageReader
from tests.engines import engine_of, greedy, run, run_ahead, sampled, small_llm, tokens_of
from tests.runtime.multimodal.checkpoints import picture
from tests.runtime.multimodal.qwen_vl import logprob_error, prompt_with
from tests.runtime.multimodal.test_images import saved

WITH_LOGPROBS = greedy(4, logprobs=3)


@pytest.fixture(scope="module")
def shared(qwen):
    with small_llm(qwen("qwen3_vl"), max_num_batched_tokens=64, max_num_seqs=16) as llm:
        yield llm


@pytest.fixture
def batches(monkeypatch):
    """For each step that runs the tower, the tokens of its images."""
    steps, encode = [], ImageEncoder.encode

    def recording(self, layouts, pixels):
        steps.append([layout.num_tokens for layout in layouts])
        return encode(self, layouts, pixels)

    monkeypatch.setattr(ImageEncoder, "encode", recording)
    return steps


@pytest.fixture
def held(monkeypatch):
    """Preprocessing waits for this event. Its `started` lists the threads that got there."""
    event, pixels = threading.Event(), QwenProcessor.pixels
    event.started = []

    def waiting(self, image, layout):
        event.started.append(threading.current_thread())
        assert event.wait(60)
        return pixels(self, image, layout)

    monkeypatch.setattr(QwenProcessor, "pixels", waiting)
    yield event
    event.set()


def queue_of(llm):
    return engine_of(llm).core.scheduler._prefill_gate._pixels


def test_a_step_encodes_several_images_within_its_budget(shared, qwen, batches):
    images = [picture(32, 40, seed) for seed in range(100, 107)]
    outputs = run(shared, [prompt_with(x, before="") for x in images], WITH_LOGPROBS)
    assert [size for step in batches for size in step] == [20] * 7
    assert max(map(len, batches)) == 3
    for image, output in zip(images, outputs, strict=True):
        assert logprob_error(qwen("qwen3_vl"), [image], output) < 2e-3

    batches.clear()
    large = [picture(96, 80, seed) for seed in (110, 111)]
    run(shared, prompt_with(*large, mm_processor_kwargs={"max_pixels": 8000}), greedy(1))
    assert batches == [[120], [120]]


@pytest.mark.parametrize("before", ["", "On market days"])
def test_other_requests_decode_while_an_image_is_preprocessed(shared, qwen, held, before):
    engine, image = shared.llm_engine, picture(seed=120 + len(before))
    engine.add_request("text", "The tide", greedy(30))
    engine.step()
    engine.add_request("image", prompt_with(image, before=before), WITH_LOGPROBS)
    outputs = {}
    for _ in range(10):
        outputs |= {output.request_id: output for output in engine.step()}
    assert len(outputs["text"].outputs[0].token_ids) >= 10
    assert "image" not in outputs
    held.set()
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
    assert logprob_error(qwen("qwen3_vl"), [image], outputs["image"]) < 2e-3
    assert threading.current_thread() not in held.started


def test_pixels_ahead_are_bounded_and_freed_after_an_abort(shared, held, monkeypatch):
    monkeypatch.setattr(pixel_queue, "MAX_BYTES_AHEAD", 3 * 32 * 40 * 3)
    engine = shared.llm_engine
    engine.add_request("text", "The tide", greedy(30))
    engine.step()
    names = [str(seed) for seed in range(130, 150)]
    for name in names:
        engine.add_request(name, prompt_with(picture(32, 40, int(name))), greedy(1))
    engine.step()
    assert len(queue_of(shared)._jobs) == 3
    engine.abort_request(names)
    while engine.has_unfinished_requests():
        engine.step()
    assert not queue_of(shared)._jobs
    assert not queue_of(shared)._waiting


def test_one_open_file_may_be_in_many_prompts(shared, batches):
    opened = Image.open(io.BytesIO(saved(picture(600, 400, 150), "JPEG")))
    prompts = [prompt_with(opened, before=f"{number}") for number in range(12)]
    run(shared, prompts, greedy(1))
    assert batches == [[54]]


def test_jobs_are_decoded_in_threads_as_they_were_when_read(shared, tmp_path, monkeypatch):
    """The caller uses one file, one array and one params object for all, and some files are bad."""
    images = [picture(32, 40, seed) for seed in range(160, 166)]
    expected = tokens_of(run(shared, [prompt_with(x, x) for x in images], greedy(6)))
    path, array, params = tmp_path / "page.png", np.zeros((40, 32, 3), np.uint8), greedy()
    threads, decode = set(), ImageReader._decode_file
    monkeypatch.setattr(
        ImageReader,
        "_decode_file",
        lambda self, data: threads.add(threading.current_thread()) or decode(self, data),
    )

    def jobs():
        for _ in range(40):  # more than are read ahead
            path.write_bytes(saved(images[0])[:200])
            yield prompt_with(path), params
        for length, image in enumerate(images, 1):
            image.save(path)
            array[...] = image
            params.max_tokens = length
            yield prompt_with(path, array), params
        yield prompt_with(tmp_path / "missing.png"), params

    results = dict(shared.generate_unordered(jobs()))
    assert all("page.png" in str(results[position]) for position in range(40))
    assert "missing.png" in str(results[46])
    for index, tokens in enumerate(expected):
        assert results[40 + index].outputs[0].token_ids == tokens[: index + 1]
    assert threads
    assert threading.current_thread() not in threads


def test_a_job_with_a_corrupt_open_file_is_refused(shared):
    """Pillow's second attempt at such a file succeeds, with the rows that the first one decoded."""
    data = bytearray(saved(picture(64, 64)))
    data[200:400] = bytes([255]) * 200
    with pytest.raises(OSError, match="data stream"):
        Image.open(io.BytesIO(data)).load()
    jobs = [(prompt_with(x), greedy(1)) for x in (Image.open(io.BytesIO(data)), picture())]
    results = dict(shared.generate_unordered(jobs))
    assert "cannot use the image" in str(results[0])
    assert results[1].outputs[0].finish_reason == "length"


def test_huge_min_pixels_are_refused_without_their_memory(shared):
    prompt = prompt_with(*[picture(8, 8)] * 4, mm_processor_kwargs={"min_pixels": 2**30})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="the vision tower has memory for"):
            run(shared, prompt, greedy(1))
        assert tracemalloc.get_traced_memory()[1] < 2**25  # one image's ids would take 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_closing_ends_the_threads(qwen):
    before = set(threading.enumerate())
    with small_llm(qwen("qwen3_vl")) as llm:
        list(llm.generate_unordered([(prompt_with(picture()), greedy(1))]))
        started = [x for x in set(threading.enumerate()) - before if "stepgraph image" in x.name]
    assert len({thread.name for thread in started}) == 3
    for thread in started:
        thread.join(10)
        assert not thread.is_alive(), thread.name


def run_out_of_memory(patch, size):
    """Preprocessing fails for images of this size."""
    pixels = QwenProcessor.pixels

    def failing(self, image, layout):
        return bytearray(2**62) if image.size == size else pixels(self, image, layout)

    patch.setattr(QwenProcessor, "pixels", failing)


def assert_fails_alone(llm, folder, before):
    good, bad = picture(seed=170 + len(before)), picture(33, 41, len(before))
    failing = prompt_with(bad, before=before)
    with pytest.MonkeyPatch.context() as patch:
        run_out_of_memory(patch, bad.size)
        prompts = [prompt_with(good), failing, prompt_with(good, bad), prompt_with(), failing]
        outputs = run(llm, prompts, sampled(4, seed=0, logprobs=3, n=2))
        outputs += run(llm, [failing, prompt_with(good)], WITH_LOGPROBS)  # with nothing running
    for index in (1, 2, 4, 5):
        for completion in outputs[index].outputs:
            assert (completion.finish_reason, completion.token_ids) == ("error", [])
            assert "preprocessing an image raised MemoryError" in completion.stop_reason
    for index, images in {0: [good], 3: [], 6: [good]}.items():
        assert logprob_error(folder, images, outputs[index]) < 2e-3
    (output,) = run(llm, failing, WITH_LOGPROBS)  # no cache has kept anything of the failure
    assert logprob_error(folder, [bad], output) < 2e-3


@pytest.mark.parametrize("before", ["", "On market days"])
def test_a_failure_in_a_thread_ends_only_its_request(shared, qwen, before):
    assert_fails_alone(shared, qwen("qwen3_vl"), before)


@pytest.mark.slow
def test_a_failure_on_one_rank_ends_the_request_on_both(qwen):
    bad = picture(33, 41)

    def fail_on_the_first_rank(worker):
        if torch.distributed.get_rank() == 0:
            run_out_of_memory(pytest.MonkeyPatch(), bad.size)

    devices = {"devices": [0, 0]} if torch.cuda.is_available() else {}
    with small_llm(qwen("qwen3_vl"), tensor_parallel_size=2, enforce_eager=True, **devices) as llm:
        llm.collective_rpc(fail_on_the_first_rank)
        prompts = [prompt_with(bad, before=""), prompt_with(picture()), prompt_with(bad)]
        outputs = run(llm, prompts, WITH_LOGPROBS)
    assert [x.outputs[0].finish_reason for x in outputs] == ["error", "length", "error"]
    assert logprob_error(qwen("qwen3_vl"), [picture()], outputs[1]) < 2e-3


@pytest.mark.slow
def test_without_chunked_prefill_a_prompt_is_one_step(qwen, batches):
    images = [picture(seed=seed) for seed in range(3)]
    options = {"enable_chunked_prefill": False, "max_num_batched_tokens": 256}
    with small_llm(qwen("qwen3_vl"), **options) as llm:
        outputs = run(llm, [prompt_with(*images), prompt_with(*images[::-1])], WITH_LOGPROBS)
        assert batches == [[54] * 3]
        assert_fails_alone(llm, qwen("qwen3_vl"), "On market days")
    assert logprob_error(qwen("qwen3_vl"), images[::-1], outputs[1]) < 2e-3


@pytest.mark.slow
def test_batch_invariance_covers_the_tower(qwen):
    prompts = [prompt_with(picture(30 + 9 * seed, 40, seed)) for seed in range(4)]
    with small_llm(qwen("qwen3_vl"), batch_invariant=True, compilation_config=3) as llm:
        together = run(llm, prompts, WITH_LOGPROBS)
        engine_of(llm).core.reset_kv_cache()
        alone = [run(llm, prompt, WITH_LOGPROBS)[0] for prompt in prompts]
    for first, second in zip(together, alone, strict=True):
        assert np.array_equal(*(x.outputs[0].logprobs.logprobs for x in (first, second)))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_the_tower_stays_within_its_reserved_memory(qwen, family):
    options = {"max_model_len": 512, "max_num_batched_tokens": 4096, "dtype": "bfloat16"}
    with small_llm(qwen(family), compilation_config=3, **options) as llm:
        (encoder,) = [x._encoder for x in engine_of(llm).core.features if type(x) is ImageFeatures]
        layout = encoder._processor.layout((64, 64))
        pixels = torch.zeros(layout.pixel_shape, dtype=torch.uint8)
        encoder.encode([layout], [pixels])
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        encoder.encode([layout] * 64, [pixels] * 64)
        used = torch.cuda.max_memory_allocated() - before
        assert used < engine_of(llm).budget.usage["the tower's activations"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5", {}),
        ("qwen2_5_vl", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}),
        ("qwen3_vl", {"kv_transfer_config": {"kv_connector": "OffloadingConnector"}}),
    ],
)
def test_random_arrivals_aborts_and_failures_change_no_other_result(
    qwen, family, options, monkeypatch
):
    chance, pixels = random.Random(0), QwenProcessor.pixels
    images = [picture(30 + 11 * seed, 40, seed) for seed in range(5)]
    num_calls = itertools.count(1)

    def unreliable(self, image, layout):
        number = next(num_calls)
        time.sleep(number % 3 / 200)
        return pixels(self, image, layout) if number % 5 else bytearray(2**62)

    monkeypatch.setattr(QwenProcessor, "pixels", unreliable)
    small = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 12, "image_cache_bytes": 0}
    cases, outputs = {}, {}
    with small_llm(qwen(family), **small, **options) as llm:
        run_ahead(llm)
        engine = llm.llm_engine
        while len(cases) < 60 or engine.has_unfinished_requests():
            if len(cases) < 60 and chance.random() < 0.15:
                name = str(len(cases))
                cases[name] = chance.choices(images, k=chance.randrange(3))
                prompt = prompt_with(*cases[name], before=chance.choice(["", "The tide"]))
                params = sampled(10, seed=0, logprobs=3, n=chance.randint(1, 2))
                engine.add_request(name, prompt if cases[name] else "The tide", params)
            if cases and chance.random() < 0.02:
                engine.abort_request([str(len(cases) - 1)])
            outputs |= {x.request_id: x for x in engine.step() if x.finished}
    reasons = {name: {x.finish_reason for x in outputs[name].outputs} for name in outputs}
    whole = [name for name in outputs if reasons[name] == {"length"}]
    assert len(whole) > 20
    assert {"error"} in reasons.values()
    for name in whole:
        assert logprob_error(qwen(family), cases[name], outputs[name]) < 2e-3
