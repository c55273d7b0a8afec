import base64
import io
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from stepgraph import LLM, SamplingParams, compilation_counter
from stepgraph.runtime.multimodal.images.reader import ImageReader
from tests.engines import DEVICE, engine_of, greedy, metric, run, sampled, small_llm, tokens_of
from tests.runtime.lora.adapters import _with_adapter, save_adapter
from tests.runtime.multimodal.checkpoints import image_logprob_error, picture, rewrite, save_vision

WITH_LOGPROBS = greedy(8, logprobs=3)


def image_prompt(*images, before="The tide"):
    text = before + "".join(f" <image> went out {index}" for index in range(len(images)))
    return {"prompt": text, "multi_modal_data": {"image": list(images)}}


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


def record_encoder_calls(llm, monkeypatch):
    calls, tower = [], engine_of(llm).model.vision
    encode = tower.encode
    monkeypatch.setattr(tower, "encode", lambda *inputs: calls.append(1) or encode(*inputs))
    return calls


@pytest.fixture(scope="module")
def shared(vision_checkpoint):
    options = {"enable_lora": True, "enable_sleep_mode": True, "limit_mm_per_prompt": {"image": 3}}
    with small_llm(vision_checkpoint("llava"), **options) as llm:
        yield llm


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("llava", 0),
        ("idefics3", 0),
        pytest.param("idefics3", 3, marks=pytest.mark.slow),
        pytest.param("llava", 3, marks=pytest.mark.slow),
        pytest.param("llava with siglip", 0, marks=pytest.mark.slow),
    ],
)
def test_it_matches_transformers_through_chunks_and_preemption(vision_checkpoint, family, mode):
    wide, tall, dot = picture(200, 60, 1), picture(64, 90, 2), picture(1, 1, 3)
    cases = [[wide], [], [tall, wide], [dot], [picture(64, 90, 4)]]
    params = [sampled(40, seed=index, logprobs=3) for index in range(5)]
    options = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 14, "image_cache_bytes": 0}
    captured = compilation_counter.num_cudagraph_captured
    with small_llm(vision_checkpoint(family), compilation_config=mode, **options) as llm:
        outputs = run(llm, [image_prompt(*images) for images in cases], params)
        assert metric(llm, "num_preemptions")
        assert (compilation_counter.num_cudagraph_captured > captured) == (DEVICE == "cuda")
    for images, output in zip(cases, outputs, strict=True):
        assert image_logprob_error(vision_checkpoint(family), images, output) < 2e-3
    assert image_logprob_error(vision_checkpoint(family), [tall], outputs[4]) > 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_fused_kernels_in_half_precision_stay_close(vision_checkpoint, family):
    with small_llm(vision_checkpoint(family), compilation_config=3, dtype="auto") as llm:
        (output,) = run(llm, image_prompt(picture()), WITH_LOGPROBS)
    assert image_logprob_error(vision_checkpoint(family), [picture()], output) < 0.4


@pytest.mark.slow
def test_processor_settings_for_one_prompt(vision_checkpoint):
    folder, image = vision_checkpoint("idefics3"), picture(200, 90)
    settings = [{}, {"do_image_splitting": False}, {"image_mean": [0.1, 0.2, 0.3]}]
    with small_llm(folder) as llm:
        prompts = [image_prompt(image) | {"mm_processor_kwargs": x} for x in settings]
        for options, output in zip(settings, run(llm, prompts, WITH_LOGPROBS), strict=True):
            assert image_logprob_error(folder, [image], output, **options) < 2e-3
        for options, message in [
            ({"image_mean": [0.1, 0.2]}, "the processor fails"),
            ({"size": {"longest_edge": 10**6}}, "size in mm_processor_kwargs must be"),
            ({"max_image_size": {"longest_edge": 1}}, "max_image_size in mm_processor_kwargs"),
            ({"max_image_size": {"longest_edge": 96}}, "the model sees 48 by 48"),
        ]:
            with pytest.raises(ValueError, match=message):
                run(llm, image_prompt(image), WITH_LOGPROBS, mm_processor_kwargs=options)
        line = image_prompt(Image.new("RGB", (2_000_000, 1)))  # it would be padded to 41,667 tiles
        with pytest.raises(ValueError, match="so narrow"):
            run(llm, line, WITH_LOGPROBS, mm_processor_kwargs={"do_resize": False})


@pytest.mark.parametrize(
    ("options", "width"),
    [
        ({"do_resize": False}, 2_000_000),
        ({"size": {"shortest_edge": 1}}, 2_000_000),
        ({"do_pad": True}, 10_000),
    ],
    ids=str,
)
def test_no_setting_pads_a_narrow_image_past_the_limit(shared, monkeypatch, options, width):
    from transformers import LlavaImageProcessorPil

    if "do_pad" in options:  # LLaVA's own processor pads to a square, and CLIP's does not
        processor = engine_of(shared).modality._processor._processor
        own = LlavaImageProcessorPil(size={"shortest_edge": 48}, crop_size=48)
        monkeypatch.setattr(processor, "image_processor", own)
        monkeypatch.setitem(engine_of(shared).modality._processor._settings, "do_pad", False)
    prompt = image_prompt(Image.new("RGB", (width, 1)))
    with pytest.raises(ValueError, match="so narrow"):
        run(shared, prompt, greedy(1), mm_processor_kwargs=options)


def test_the_prefix_cache_is_keyed_by_image_content(shared, vision_checkpoint):
    first, second, other = (picture(seed=seed) for seed in (10, 11, 12))
    cases = [[first, second], [first.copy(), second.copy()], [first, other], [other, second]]
    outputs = [
        run(shared, image_prompt(*x, before="On market days " * 5), WITH_LOGPROBS)[0] for x in cases
    ]
    ids = np.array(outputs[0].prompt_token_ids)
    starts = (ids == engine_of(shared).model.image_token_id).nonzero()[0][[36, 0]]
    assert starts[1] >= 16
    expected = [0, *(x // 16 * 16 for x in (len(ids) - 1, *starts))]
    assert [x.num_cached_tokens for x in outputs] == expected
    for images, output in zip(cases, outputs, strict=True):
        assert image_logprob_error(vision_checkpoint("llava"), images, output) < 2e-3


def test_features_are_cached_under_their_budget(vision_checkpoint, monkeypatch):
    options = {"enable_prefix_caching": False, "max_num_batched_tokens": 8}
    with small_llm(vision_checkpoint("llava"), image_cache_bytes=2 * 36 * 64 * 4, **options) as llm:
        calls, counts = record_encoder_calls(llm, monkeypatch), []
        for seed in (0, 1, 0, 2, 0, 1):
            run(llm, image_prompt(picture(seed=seed)), greedy(1))
            counts.append(len(calls))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_chat_takes_images_in_every_form(shared, vision_checkpoint, tmp_path):
    image, path = picture(seed=20), tmp_path / "a b.png"
    image.save(path)
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(image)}},
        {"type": "image_url", "image_url": path.as_uri()},
        {"type": "image_pil", "image_pil": image},
        {"type": "image", "path": str(path)},
        {"type": "image", "image": np.asarray(image)},
        {"type": "image", "image": torch.tensor(np.asarray(image)).permute(2, 0, 1)},
    ]
    question, rules = {"type": "text", "text": "What?"}, {"role": "system", "content": "Look."}
    chats = [[rules, {"role": "user", "content": [part, question]}] for part in parts]
    outputs = shared.chat(chats, WITH_LOGPROBS, use_tqdm=False)
    assert outputs[0].prompt == "[system] Look. [user] <image>What? [assistant]"
    assert max(image_logprob_error(vision_checkpoint("llava"), [image], x) for x in outputs) < 2e-3


def test_a_template_of_strings_gets_placeholders_before_the_text(shared, vision_checkpoint):
    image = picture(seed=21)
    parts = [{"type": "text", "text": "What?"}, {"type": "image", "image": image}]
    placed = [{"type": "text", "text": "Is <image> wet?"}, {"type": "image", "image": image}]
    chats = [[{"role": "user", "content": content}] for content in (parts, placed)]
    outputs = shared.chat(chats, WITH_LOGPROBS, False, chat_template="Q: {{ messages[0].content }}")
    assert [output.prompt for output in outputs] == ["Q: <image>\nWhat?", "Q: Is <image> wet?"]
    assert (
        max(image_logprob_error(vision_checkpoint("llava"), [image], output) for output in outputs)
        < 2e-3
    )


def test_chats_with_images_lose_nothing(shared):
    content = [{"type": "image", "image": picture()}, {"type": "text", "text": "What?"}]
    chat = [{"role": "developer", "content": "Look."}, {"role": "user", "content": content}]
    (output,) = shared.chat(chat, greedy(1), use_tqdm=False)
    assert output.prompt == "[system] Look. [user] <image>What? [assistant]"
    blind = "{% for m in messages %}{% for part in m.content %}{{ part.text }}"
    blind += "{% endfor %}{% endfor %}"
    with pytest.raises(ValueError, match="would drop an image"):
        shared.chat(chat, chat_template=blind)
    with pytest.raises(ValueError, match="would drop the argument tools"):
        shared.chat(chat, tools=[{"name": "clock"}])


def test_rotated_grey_palette_and_transparent_images_become_upright_rgb():
    image, reader, exif = picture(), ImageReader(), Image.Exif()
    exif[0x0112] = 6
    turned = saved(image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    grey, palette, clear = image.convert("L"), image.quantize(8), image.convert("RGBA")
    clear.paste((9, 9, 9, 0), (0, 0, 20, 50))
    whitened = image.copy()
    whitened.paste("white", (0, 0, 20, 50))
    keyed = np.where((np.asarray(palette) == 0)[..., None], 255, palette.convert("RGB"))
    cases = [
        (turned, image), (Image.open(io.BytesIO(turned)), image), (grey, grey.convert("RGB")),
        (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey.convert("RGB")),
        (saved(palette, "GIF"), palette.convert("RGB")), (saved(palette, transparency=0), keyed),
        (clear, whitened), (saved(clear, "WEBP", lossless=True), whitened),
        (saved(image.convert("CMYK"), "TIFF"), image),
    ]  # fmt: skip
    for given, expected in cases:
        assert np.array_equal(reader.pixels(reader.read(given)), expected)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (image_prompt(picture()) | {"prompt": "None"}, "0 of the placeholder <image>.* 1 images"),
        ("One <image>", "1 of the placeholder <image>.* 0 images"),
        (image_prompt(*[picture()] * 4), "limit_mm_per_prompt is 3"),
        (image_prompt(picture(), before="tar " * 240), "no room for output"),
        (image_prompt(saved(picture())[:300]), "cannot use the bytes: .*truncated"),
        (image_prompt(b"%!PS-Adobe-3.0 EPSF-3.0"), "none of JPEG, PNG"),
        (image_prompt(b"P5 9000 9000 255 "), "9000 by 9000 pixels"),
        (image_prompt(b"P5 90000 90000 255 "), "limit of 80,000,000"),
        (image_prompt(np.zeros((9, 9, 3))), "must be uint8"),
        (image_prompt(np.zeros((1, 50000), np.uint8)), "so narrow"),
        (image_prompt("data:image/png;base64,$$$"), "not base64"),
        (image_prompt("http://example.invalid/a.png"), "is not fetched"),
        (image_prompt("."), "must be a file"),
        (image_prompt({}), "must be a Pillow image"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_images_are_refused_before_any_work(shared, monkeypatch, prompt, message):
    calls = record_encoder_calls(shared, monkeypatch)
    with pytest.raises(ValueError, match=f"prompt 1: .*{message}"):
        run(shared, [image_prompt(picture(seed=30)), prompt], WITH_LOGPROBS)
    assert not calls


def test_what_cannot_work_is_refused(vision_checkpoint, llm, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="of type 'text' for this model"):
        llm.chat([{"role": "user", "content": [{"type": "image_pil", "image_pil": picture()}]}])
    with pytest.raises(ValueError, match="is for images, and this model takes none"):
        run(llm, {"prompt": "The tide", "mm_processor_kwargs": {"max_pixels": 9}}, greedy())
    with pytest.raises(ValueError, match="has no 'do_resized'"):
        small_llm(vision_checkpoint("llava"), mm_processor_kwargs={"do_resized": False})
    folder = shutil.copytree(vision_checkpoint("llava"), tmp_path / "older")
    rewrite(folder / "processor_config.json", num_additional_image_tokens=0)
    with pytest.raises(ValueError, match="35 tokens, and the model sees 36"):
        run(small_llm(folder), image_prompt(picture()), WITH_LOGPROBS)
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ValueError, match=r"needs PIL.*images extra"):
        small_llm(vision_checkpoint("llava"))


def test_an_adapter_of_the_language_part_matches_peft(shared, vision_checkpoint, tmp_path):
    folder, image = vision_checkpoint("llava"), picture(seed=40)
    ours = save_adapter(folder, tmp_path / "a", target_modules=r".*language_model.*(q|down)_proj")
    adapted, plain = run(
        shared, [image_prompt(image)] * 2, WITH_LOGPROBS, lora_request=[ours, None]
    )
    assert (
        image_logprob_error(folder, [image], adapted, _with_adapter(folder, ours.lora_path)) < 2e-3
    )
    assert (
        image_logprob_error(folder, [image], plain)
        < 2e-3
        < 0.02
        < image_logprob_error(folder, [image], adapted)
    )
    both = save_adapter(folder, tmp_path / "b", target_modules=["q_proj"])
    with pytest.raises(ValueError, match=r"adapts model\.vision_tower.*vision towers"):
        run(shared, image_prompt(image), WITH_LOGPROBS, lora_request=both)


def test_new_weights_drop_cached_features(shared, vision_checkpoint, tmp_path):
    retrained, prompt = save_vision("llava", tmp_path, seed=1), image_prompt(picture())
    run(shared, prompt, WITH_LOGPROBS)
    shared.sleep(2), shared.wake_up()
    shared.load_weights(load_file(retrained / "model.safetensors"))
    (output,) = run(shared, prompt, WITH_LOGPROBS)
    shared.reload_weights(vision_checkpoint("llava"))
    assert image_logprob_error(retrained, [picture()], output) < 2e-3


def test_drafts_change_no_token(shared, vision_checkpoint):
    drafts = {"method": "ngram", "prompt_lookup_min": 1, "back_off": False}
    prompts = [image_prompt(picture()), image_prompt(picture(seed=1), picture())]
    with small_llm(vision_checkpoint("llava"), speculative_config=drafts) as llm:
        assert tokens_of(run(llm, prompts, greedy())) == tokens_of(run(shared, prompts, greedy()))


@pytest.mark.slow
@pytest.mark.network
def test_real_weights_match_transformers():
    name, options = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
    image = Image.new("RGB", (300, 200), "red")
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What colour is this?"}]
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=3)
    small = {"max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 48}
    with LLM(
        name, dtype="float32", enforce_eager=True, mm_processor_kwargs=options, **small
    ) as llm:
        (output,) = llm.chat([{"role": "user", "content": parts}], params, use_tqdm=False)
    assert "red" in output.outputs[0].text.lower()
    assert image_logprob_error(name, [image], output, **options) < 2e-3
