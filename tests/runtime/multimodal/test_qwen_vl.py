import json
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from stepgraph import compilation_counter
from stepgraph.runtime.multimodal.images.qwen_processor import QwenProcessor
from tests.engines import (
    engine_of,
    greedy,
    metric,
    run,
    run_ahead,
    run_python,
    sampled,
    small_llm,
    tokens_of,
)
from tests.marks import slow
from tests.runtime.lora.adapters import _with_adapter, save_adapter
from tests.runtime.multimodal.checkpoints import picture, rewrite
from tests.runtime.multimodal.qwen_vl import (
    FAMILIES,
    IMAGE,
    logprob_error,
    prompt_with,
    reference,
    reference_pixels,
    save_qwen_vl,
)

WITH_LOGPROBS = greedy(8, logprobs=3)
WIDE, TALL, DOT = picture(200, 60, 1), picture(30, 70, 2), picture(1, 1, 3)
CASES = [[WIDE], [], [TALL, WIDE], [DOT, DOT, TALL], [picture(30, 70, 4)]]


@pytest.fixture(scope="module")
def shared(qwen):
    options = {"enable_lora": True, "enable_sleep_mode": True, "enable_prompt_embeds": True}
    with small_llm(qwen("qwen3_vl"), **options) as llm:
        yield llm


def assert_matches(folder, cases, outputs, tolerance=2e-3):
    for images, output in zip(cases, outputs, strict=True):
        assert logprob_error(folder, images, output) < tolerance


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        *[(x, 0) if x in ("qwen2_5_vl", "qwen3_vl", "qwen3_5") else slow(x, 0) for x in FAMILIES],
        *[pytest.param(family, 3, marks=pytest.mark.gpu) for family in FAMILIES],
    ],
)
def test_it_matches_transformers_through_chunks_preemption_and_forks(qwen, family, mode):
    params = [sampled(24, seed=index, logprobs=3, n=1 + (index == 2)) for index in range(5)]
    options = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 12, "image_cache_bytes": 0}
    with small_llm(qwen(family), compilation_config=mode, **options) as llm:
        run_ahead(llm)
        outputs = run(llm, [prompt_with(*images) for images in CASES], params)
        assert metric(llm, "num_preemptions")
    assert_matches(qwen(family), CASES, outputs)
    assert logprob_error(qwen(family), [TALL], outputs[4]) > 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_long_steps_in_half_precision_stay_close(qwen, family):
    """Several images share a batch of the tower, and the last layer runs on the last tokens."""
    cases = [[picture(90 + seed, 70, seed)] for seed in range(24)]
    options = {"max_num_seqs": 32, "max_num_batched_tokens": 2048, "dtype": "float16"}
    with small_llm(qwen(family), compilation_config=3, **options) as llm:
        outputs = run(llm, [prompt_with(*images) for images in cases], WITH_LOGPROBS)
    assert_matches(qwen(family), cases, outputs, tolerance=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_rope_is_fused_and_the_tower_is_cached_without_inductor(qwen, family, tmp_path):
    passes = ["fuse_rotation", "fuse_projections", "fuse_norms", "fuse_residuals"]
    passes += ["fuse_attention_gate"]
    config = {"mode": 3, "pass_config": dict.fromkeys(passes, True), "cache_dir": str(tmp_path)}
    for num_traces in (2, 0):
        before = compilation_counter.num_graphs_seen
        with small_llm(qwen(family), compilation_config=config) as llm:
            outputs = run(llm, [prompt_with(*images) for images in CASES], WITH_LOGPROBS)
            fusions = engine_of(llm).compiled.summary["fusions"]
        assert compilation_counter.num_graphs_seen - before == num_traces
        assert fusions["fuse_rotation"] == (2 if family == "qwen3_5" else 3)
        assert fusions["fuse_residuals"] == 6
        assert_matches(qwen(family), CASES, outputs)
    code = """
        import json, sys
        from tests.engines import small_llm
        config = json.loads(sys.argv[2])
        small_llm(sys.argv[1], compilation_config=config, limit_mm_per_prompt={"image": 1})
        print("torch._inductor.compile_fx" in sys.modules)
    """
    assert run_python(code, qwen(family), json.dumps(config))[0].strip() == "False"


@pytest.mark.parametrize("family", ["qwen3_vl", slow("qwen3_5")])
def test_a_prefix_that_ends_in_or_after_an_image_keeps_its_positions(qwen, family):
    cases = [[WIDE, TALL], [WIDE, TALL], [WIDE, DOT], [picture(200, 60, 9), TALL]]
    with small_llm(qwen(family), image_cache_bytes=0) as llm:
        outputs = [run(llm, prompt_with(*images), WITH_LOGPROBS)[0] for images in cases]
    cached = [output.num_cached_tokens for output in outputs]
    assert cached[1] >= 64
    assert cached[3] == 0
    assert cached[2] >= 48 or family == "qwen3_5"  # it resumes only from a snapshot
    assert_matches(qwen(family), cases, outputs)


@pytest.mark.parametrize(
    ("family", "method", "mode"),
    [
        ("qwen3_vl", "ngram", 0),
        slow("qwen2_5_vl", "draft_model", 0),
        slow("qwen3_5", "mtp", 0),
        pytest.param("qwen3_vl", "ngram", 3, marks=pytest.mark.gpu),
        pytest.param("qwen3_5", "mtp", 3, marks=pytest.mark.gpu),
    ],
)
def test_drafts_are_verified_at_their_positions(qwen, family, method, mode, tmp_path):
    folder = with_mtp_head(qwen(family), tmp_path) if method == "mtp" else qwen(family)
    drafts = {"method": method, "num_speculative_tokens": 3, "back_off": False}
    drafts |= {"ngram": {"prompt_lookup_min": 1}, "draft_model": {"model": str(folder)}}.get(
        method, {}
    )
    with small_llm(folder, speculative_config=drafts, compilation_config=mode) as llm:
        outputs = run(llm, [prompt_with(*images) for images in CASES], greedy(24, logprobs=3))
        assert metric(llm, "spec_decode_num_draft_tokens")
    assert_matches(qwen(family), CASES, outputs)


def with_mtp_head(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "mtp")
    weights = load_file(folder / "model.safetensors")
    layer = "model.language_model.layers.2."
    head = {"mtp.layers.0." + x.removeprefix(layer): w for x, w in weights.items() if layer in x}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    head |= {f"mtp.{name}.weight": torch.zeros(64) for name in norms}
    head["mtp.fc.weight"] = torch.eye(64).repeat(1, 2)
    save_file(weights | {x: w.clone() for x, w in head.items()}, folder / "model.safetensors")
    return folder


def test_processor_settings_for_one_prompt(shared, qwen):
    settings = [
        {},
        {"max_pixels": 1024},
        {"size": {"shortest_edge": 6000, "longest_edge": 8000}},
        {"resample": 2, "fps": 1},
    ]
    prompts = [prompt_with(TALL, mm_processor_kwargs=options) for options in settings]
    outputs = run(shared, prompts, WITH_LOGPROBS)
    assert len({len(output.prompt_token_ids) for output in outputs}) == 3
    for options, output in zip(settings, outputs, strict=True):
        assert logprob_error(qwen("qwen3_vl"), [TALL], output, **options) < 2e-3

    # The call's settings lie beneath the prompt's own.
    again = run(shared, prompts[:2], WITH_LOGPROBS, mm_processor_kwargs={"max_pixels": 512})
    assert len(again[0].prompt_token_ids) < len(again[1].prompt_token_ids)
    assert again[1].prompt_token_ids == outputs[1].prompt_token_ids


def test_chat_takes_the_processors_template_and_settings(shared, qwen):
    parts = [{"type": "image", "image": WIDE}, {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": parts}]
    options = {"max_pixels": 1024}
    (output,) = shared.chat(messages, WITH_LOGPROBS, use_tqdm=False, mm_processor_kwargs=options)
    assert output.prompt == f"<s>user: [{IMAGE}]What?</s>"
    assert logprob_error(qwen("qwen3_vl"), [WIDE], output, **options) < 2e-3
    stream = shared.stream_chat(messages, greedy(8), mm_processor_kwargs=options)
    assert "".join(stream) == output.outputs[0].text


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (prompt_with(b""), "it is empty"),
        (prompt_with(picture(1, 201)), "at most 200 times the other"),
        (prompt_with(DOT, mm_processor_kwargs={"min_pixels": 10**6}), "has memory for 256"),
        (prompt_with(TALL, mm_processor_kwargs={"do_resize": False}), "multiples of 8"),
        (prompt_with(DOT, mm_processor_kwargs={"max_pixel": 9}), "no 'max_pixel'.*max_pixels"),
        (prompt_with(DOT, mm_processor_kwargs={"max_pixels": "9"}), "max_pixels must be"),
        (prompt_with(DOT, mm_processor_kwargs={"size": {"height": 9}}), "a key of size"),
        (prompt_with(DOT, mm_processor_kwargs=[1]), "mm_processor_kwargs must be"),
        (prompt_with(DOT) | {"multi_modal_data": {"image": [DOT] * 1025}}, "the limit is 1024"),
        (prompt_with() | {"multi_modal_data": {"video": []}}, "this model takes 'image'"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input_is_refused(shared, prompt, message):
    with pytest.raises(ValueError, match=f"prompt 1: .*{message}"):
        run(shared, [prompt_with(DOT), prompt], WITH_LOGPROBS)


def test_the_processor_matches_transformers(shared):
    engine = engine_of(shared)
    processor = QwenProcessor.load(engine.builders[0].context.checkpoint, engine.model)
    chance = random.Random(0)
    for seed in range(40):
        image = picture(chance.randint(1, 150), chance.randint(1, 150), seed)
        layout = processor.layout(image.size)
        expected = reference_pixels([image])
        assert [1, 2 * layout.grid[0], 2 * layout.grid[1]] == expected["image_grid_thw"][0].tolist()
        pixels = processor.normalize(processor.pixels(image, layout)).permute(0, 3, 1, 2)
        first_frame = expected["pixel_values"].view(-1, 3, 2, 4, 4)[:, :, 0]
        torch.testing.assert_close(pixels, first_frame, atol=1e-5, rtol=0)


def test_prompts_match_transformers_whole_processor(shared, qwen):
    pytest.importorskip("torchvision")  # its video processor needs it
    from transformers import AutoProcessor

    (output,) = run(shared, prompt_with(WIDE, TALL), greedy(1))
    processor = AutoProcessor.from_pretrained(qwen("qwen3_vl"))
    inputs = processor(text=output.prompt, images=[WIDE, TALL], return_tensors="pt")
    assert inputs.input_ids[0].tolist() == output.prompt_token_ids
    difference = inputs.pixel_values - reference_pixels([WIDE, TALL])["pixel_values"]
    assert difference.abs().max() < 2.01 / 255 / 0.2  # the two libraries round differently


def test_prompt_embeds_after_an_image_get_no_deepstack_features(shared, qwen):
    (with_image,) = run(shared, prompt_with(WIDE), greedy(1))
    ids = with_image.prompt_token_ids[:4] * 8
    embeddings = reference(qwen("qwen3_vl")).get_input_embeddings().weight[ids]
    outputs = run(shared, [{"prompt_embeds": embeddings}, {"prompt_token_ids": ids}], WITH_LOGPROBS)
    given, looked_up = (output.outputs[0].logprobs.logprobs for output in outputs)
    np.testing.assert_allclose(given, looked_up, atol=1e-3)


@pytest.mark.slow
def test_adapters_sleep_and_new_weights(shared, qwen, tmp_path):
    folder = qwen("qwen3_vl")
    adapter = save_adapter(folder, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    adapted, plain = run(
        shared, [prompt_with(WIDE)] * 2, WITH_LOGPROBS, lora_request=[adapter, None]
    )
    peft_model = _with_adapter(folder, adapter.lora_path).get_base_model()
    assert logprob_error(folder, [WIDE], adapted, peft_model) < 2e-3
    assert logprob_error(folder, [WIDE], plain) < 2e-3 < logprob_error(folder, [WIDE], adapted)

    retrained = save_qwen_vl("qwen3_vl", tmp_path / "retrained", seed=1)
    shared.sleep(2), shared.wake_up()
    shared.reload_weights(retrained)
    outputs = run(shared, prompt_with(WIDE), WITH_LOGPROBS)
    shared.reload_weights(folder)
    assert_matches(retrained, [[WIDE]], outputs)


@pytest.mark.gpu
def test_a_tower_compiles_on_demand_after_sleep(qwen):
    with small_llm(qwen("qwen3_5"), compilation_config=3, enable_sleep_mode=True) as llm:
        run(llm, "The tide", greedy())
        llm.sleep(), llm.wake_up()
        outputs = run(llm, prompt_with(WIDE), WITH_LOGPROBS)
    assert_matches(qwen("qwen3_5"), [[WIDE]], outputs)


@pytest.mark.slow
def test_tensor_parallel_workers(qwen):
    family = "qwen2_5_vl"  # its tower's MLPs are sharded too
    devices = {"devices": [0, 0]} if torch.cuda.is_available() else {}
    with small_llm(qwen(family), tensor_parallel_size=2, enforce_eager=True, **devices) as llm:
        outputs = run(llm, [prompt_with(*images) for images in CASES], WITH_LOGPROBS)
    assert_matches(qwen(family), CASES, outputs)


@pytest.mark.slow
def test_quantizing_on_load_leaves_the_tower(qwen):
    with small_llm(qwen("qwen2_5_vl"), quantization="fp8", quantize_activations=False) as llm:
        outputs = run(llm, prompt_with(WIDE), WITH_LOGPROBS)
        model = engine_of(llm).model
        assert model.layers[0].mlp.down_proj.quantized
        assert not model.vision.blocks[0].mlp.down_proj.quantized
    assert_matches(qwen("qwen2_5_vl"), [[WIDE]], outputs, tolerance=1.0)


@pytest.mark.slow
def test_yarn_keeps_the_sections(qwen, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
    with small_llm(qwen("qwen3_vl"), hf_overrides={"rope_parameters": yarn}) as llm:
        outputs = run(llm, prompt_with(WIDE), WITH_LOGPROBS)
    folder = shutil.copytree(qwen("qwen3_vl"), tmp_path / "yarn")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    text["rope_parameters"] |= yarn
    rewrite(folder / "config.json", text_config=text)
    assert_matches(folder, [[WIDE]], outputs)


@pytest.mark.slow
def test_text_costs_qwen3_5_no_second_trace_and_no_imports(qwen, tmp_path):
    code = """
        import sys
        sys.modules["PIL.Image"] = None
        from stepgraph import compilation_counter
        from stepgraph.compile.passes import PASSES
        from tests.engines import engine_of, greedy, run, small_llm
        passes = dict.fromkeys(PASSES, True)
        config = {"mode": 3, "cache_dir": sys.argv[2], "pass_config": passes}
        llm = small_llm(sys.argv[1], compilation_config=config, skip_tokenizer_init=True)
        llm.warmup()
        ids = [5, engine_of(llm).model.image_token_id, 7]
        run(llm, {"prompt_token_ids": ids}, greedy(2, detokenize=False))
        print(compilation_counter.num_graphs_seen, "transformers" in sys.modules)
    """
    assert run_python(code, qwen("qwen3_5"), tmp_path)[0].split() == ["1", "False"]


@pytest.mark.parametrize(
    "options",
    [{"language_model_only": True}, slow({"limit_mm_per_prompt": {"image": 0}})],
    ids=str,
)
def test_without_images_the_tower_is_not_loaded(qwen, shared, options, capsys):
    with small_llm(qwen("qwen3_vl"), **options) as llm:
        assert not hasattr(engine_of(llm).model, "vision")
        llm.explain()
        assert "no images are allowed" in capsys.readouterr().out
        expected = tokens_of(run(shared, "The tide", greedy()))
        assert tokens_of(run(llm, "The tide", greedy())) == expected
        with pytest.raises(ValueError, match="takes only text"):
            run(llm, prompt_with(DOT), greedy())
