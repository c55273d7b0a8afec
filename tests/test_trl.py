"""TRL's own trainers, with their rollouts on stepgraph."""

import importlib
import os
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

from tests.checkpoints import TEXT, reference_model, save_checkpoint
from tests.engines import DEVICE, metric

pytestmark = pytest.mark.slow
PROMPTS = [TEXT[start : start + 40] for start in range(0, 160, 20)]


@pytest.fixture
def trl(monkeypatch):
    module = pytest.importorskip("trl")

    import stepgraph.trl

    stepgraph.trl.install()
    # The engine's own tests cover compilation, which would take most of the time here.
    small = {"dtype": "float32", "compilation_config": 0, "num_gpu_blocks_override": 64}
    build = stepgraph.LLM.__init__
    monkeypatch.setattr(stepgraph.LLM, "__init__", lambda *x, **given: build(*x, **given | small))
    return module


@pytest.mark.parametrize("sleeps", [True, False])
def test_rollouts_follow_the_trained_weights(trl, tiny, tmp_path, sleeps):
    datasets = pytest.importorskip("datasets")
    errors, drifts = [], []

    @torch.no_grad()
    def logprobs(model, prompt, completion):
        tokens = torch.tensor([prompt + completion], device=model.device)
        all_logprobs = (model(tokens).logits[0, len(prompt) - 1 : -1] / 0.8).log_softmax(-1).cpu()
        return all_logprobs[range(len(completion)), completion]

    def checked_generate(**arguments):
        results = generate(**arguments)
        for prompt, completion, sampled in zip(*results[:3], strict=True):
            now, untrained = (
                logprobs(x, prompt, completion) for x in (trainer.model, reference_model(tiny))
            )
            errors.append(float((torch.tensor(sampled)[:, 0] - now).abs().max()))
            drifts.append(float((untrained - now).abs().max()))
        return results

    config = trl.GRPOConfig(
        tmp_path, use_vllm=True, vllm_mode="colocate", vllm_enable_sleep_mode=sleeps, max_steps=3,
        vllm_gpu_memory_utilization=0.02, per_device_train_batch_size=8, num_generations=4,
        max_completion_length=10, temperature=0.8, learning_rate=3e-3, bf16=False, report_to=[],
        use_cpu=DEVICE == "cpu", save_strategy="no", gradient_checkpointing=False,
    )  # fmt: skip
    with mock.patch.dict(os.environ):  # TRL sets the variables of a distributed run
        trainer = trl.GRPOTrainer(
            str(tiny),
            lambda completions, **_: [float(len(text)) for text in completions],
            config,
            datasets.Dataset.from_dict({"prompt": PROMPTS}),
        )
        generate, trainer.vllm_generation.generate = (
            trainer.vllm_generation.generate,
            checked_generate,
        )
        trainer.train()
    trainer.vllm_generation.llm.close()
    assert len(errors) == 24 and max(errors) < 1e-3
    assert max(drifts[:8]) < 1e-3 and min(drifts[8:]) > 0.02


def test_a_hybrids_rollouts_follow_the_trained_weights(trl, checkpoint, tmp_path):
    test_rollouts_follow_the_trained_weights(trl, checkpoint("qwen3.5"), tmp_path, sleeps=True)


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize(
    ("module_name", "name"),
    [
        ("trl", "Distillation"),
        ("trl.experimental.gold", "GOLD"),
        ("trl.experimental.online_dpo", "OnlineDPO"),
    ],
)
def test_other_trainers_take_a_step(trl, tiny, tmp_path, module_name, name):
    datasets = pytest.importorskip("datasets")
    module = importlib.import_module(module_name)
    teacher = {"teacher_model": str(save_checkpoint("qwen3", tmp_path / "teacher", seed=1))}
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    answer = {"role": "assistant", "content": "The tide"}
    settings, models, rows = {
        "Distillation": ({"max_completion_length": 8}, teacher, {"prompt": chats}),
        "GOLD": (
            {"max_completion_length": 8, "max_length": 128, "lmbda": 1.0},
            teacher,
            {"messages": [[*chat, answer] for chat in chats]},
        ),
        "OnlineDPO": (
            {"max_new_tokens": 8, "max_length": 128},
            {"reward_funcs": lambda completions, **_: [float(len(x)) for x in completions]},
            {"prompt": PROMPTS},
        ),
    }[name]
    config = getattr(module, f"{name}Config")(
        tmp_path, use_vllm=True, vllm_mode="colocate", max_steps=2, per_device_train_batch_size=4,
        vllm_gpu_memory_utilization=0.02, learning_rate=3e-3, bf16=False, report_to=[],
        use_cpu=DEVICE == "cpu", save_strategy="no", gradient_checkpointing=False, **settings,
    )  # fmt: skip
    tokenizer = AutoTokenizer.from_pretrained(tiny, pad_token="</s>", padding_side="left")
    with mock.patch.dict(os.environ):
        trainer = getattr(module, f"{name}Trainer")(
            str(tiny),
            args=config,
            train_dataset=datasets.Dataset.from_dict(rows),
            processing_class=tokenizer,
            **models,
        )
        trainer.train()
    with getattr(trainer, "vllm_generation", trainer).llm as llm:
        assert metric(llm, "generation_tokens") >= 8
        (pushed,) = llm.apply_model(lambda model: model.norm.weight.cpu())
    assert not torch.equal(pushed, reference_model(tiny).model.norm.weight)
