import functools

import pytest
import torch

from tests.runtime.multimodal.checkpoints import save_vision, save_whisper
from tests.runtime.multimodal.qwen_vl import save_qwen_vl


@pytest.fixture(autouse=True)
def exact_convolutions():
    """By default cuDNN rounds float32 to 10 bits, and a vision tower starts with a convolution."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def vision_checkpoint(tmp_path_factory):
    return functools.cache(lambda family: save_vision(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return functools.cache(lambda family: save_qwen_vl(family, tmp_path_factory.mktemp(family)))
