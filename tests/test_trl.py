"""TRL's own GRPO trainer, with its rollouts on stepgraph."""

import os
from unittest import mock

import pytest
import torch

from tests.checkpoints import TEXT, reference_model
from tests.engines import DEVICE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("sleeps", [True, False])
def test_rollouts_follow_the_trained_weights(tiny, tmp_path, monkeypatch, sleeps):
    datasets = pytest.importorskip("datasets")
    trl = pytest.importorskip("trl")

    import stepgraph.trl

    stepgraph.trl.install()
    # The engine's own tests cover compilation, which would take most of the time here.
    small = {"dtype": "float32", "compilation_config": 0, "num_gpu_blocks_override": 64}
    build = stepgraph.LLM.__init__
    monkeypatch.setattr(stepgraph.LLM, "__init__", lambda *x, **given: build(*x, **given | small))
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
            datasets.Dataset.from_dict(
                {"prompt": [TEXT[start : start + 40] for start in range(0, 160, 20)]}
            ),
        )
        generate, trainer.vllm_generation.generate = (
            trainer.vllm_generation.generate,
            checked_generate,
        )
        trainer.train()
    trainer.vllm_generation.llm.close()
    assert len(errors) == 24 and max(errors) < 1e-3
    assert max(drifts[:8]) < 1e-3 and min(drifts[8:]) > 0.02
