"""Each built-in kind of program that one process saves is a hit in another."""

import json

import pytest

from tests.checkpoints import BRIDGED, QUANTIZED_CHECKPOINTS, VARIANTS
from tests.engines import run_python
from tests.runtime.multimodal.checkpoints import save_embedder, save_vision, save_whisper
from tests.runtime.multimodal.cohere_asr import save_cohere_asr
from tests.runtime.multimodal.qwen_vl import save_qwen_vl
from tests.runtime.speculation.drafters import save_eagle, save_eagle3, save_with_prediction_layer

pytestmark = pytest.mark.slow

# Only the cache's verdict matters here, so Inductor is left out and no engine gets to run.
OUTCOMES = """
    import contextlib, json, sys
    from stepgraph import torch_private
    from stepgraph.runtime.assembly import phases
    from stepgraph.runtime.multimodal.audio.build import AudioBuilder
    from stepgraph.runtime.runner.model_compiler import ModelCompiler
    from tests.engines import small_llm

    class Compiled(Exception):
        pass

    def compile_and_record(*arguments, **keywords):
        compiled = compile_module(*arguments, **keywords)
        outcomes.setdefault(name, []).append(compiled.cache_outcome)
        return compiled

    def stop(*arguments):
        raise Compiled

    compile_module, ModelCompiler.compile = ModelCompiler.compile, compile_and_record
    phases.make_runner = stop
    AudioBuilder.make_features = stop  # on a GPU it runs the encoder, to measure its memory
    torch_private.compile_piece = lambda *_: (None, b"")
    torch_private.load_piece = lambda *_: None
    outcomes = {}
    for name, arguments in json.loads(sys.argv[1]).items():
        with contextlib.suppress(Compiled):
            small_llm(**arguments, compilation_config={"cache_dir": sys.argv[2]})
    from stepgraph import compilation_counter
    print(json.dumps([outcomes, compilation_counter.num_graphs_seen]))
"""


def engines(checkpoint, new_folder):
    """The arguments of each, by name."""
    tiny = checkpoint("qwen3")
    engines = {name: {"folder": checkpoint(name)} for name in VARIANTS | BRIDGED}
    engines["lora"] = {"folder": tiny, "enable_lora": True}
    engines["whisper"] = {"folder": save_whisper(new_folder()), "max_model_len": 96}
    engines["cohere-asr"] = {"folder": save_cohere_asr(new_folder()), "max_model_len": 96}
    for family in ("llava", "idefics3"):
        engines[family] = {"folder": save_vision(family, new_folder())}
    for family in ("qwen2_5_vl", "qwen3_vl"):
        engines[family] = {"folder": save_qwen_vl(family, new_folder())}
    for family in ("bert", "xlm-roberta", "distilbert", "modernbert", "mpnet"):
        engines[family] = {"folder": save_embedder(family, new_folder()), "runner": "pooling"}
        engines[family] |= {"max_model_len": None, "max_num_batched_tokens": 128}
    for name in ("awq", "ct-int4-moe", "fp8-deepseek", "gptq-act-order"):
        engines[name] = {"folder": QUANTIZED_CHECKPOINTS / name, "skip_tokenizer_init": True}
        engines[name] |= {"max_model_len": 64, "dtype": "float16"}
    heads = {"eagle": save_eagle(tiny, new_folder()), "eagle3": save_eagle3(new_folder())}
    for method, head in heads.items():
        engines[method] = {"folder": tiny, "speculative_config": {"method": method, "model": head}}
    engines["mtp"] = {"folder": save_with_prediction_layer(new_folder())}
    engines["mtp"]["speculative_config"] = {"method": "mtp"}
    return engines


def test_every_family_is_a_hit_in_another_process(checkpoint, tmp_path_factory, tmp_path):
    arguments = engines(checkpoint, lambda: tmp_path_factory.mktemp("family"))
    # In the opposite order, so that nothing depends on what the process has seen before.
    for seed, order in enumerate((arguments, dict(reversed(arguments.items())))):
        serialized = json.dumps(order, default=str)
        printed, _ = run_python(OUTCOMES, serialized, tmp_path, PYTHONHASHSEED=seed)
        outcomes, traces = json.loads(printed.splitlines()[-1])
    assert outcomes.keys() == arguments.keys()
    missed = {name: x for name, x in outcomes.items() if not all(y.startswith("hit") for y in x)}
    assert missed == {}
    assert traces == 0
