"""A working folder in which the names that the docs' programs use are small checkpoints."""

import shutil

import pytest

from tests.runtime.lora.adapters import save_adapter
from tests.runtime.multimodal.checkpoints import (
    picture,
    save_embedder,
    save_vision,
    save_whisper,
    sound,
)
from tests.runtime.speculation.drafters import save_eagle3


def write_clip(path):
    import soundfile

    soundfile.write(path, sound(1), 16000)


@pytest.fixture
def provide(tiny, tmp_path, monkeypatch):
    """Writes whichever of these files a program names."""
    writers = {
        "MODEL": lambda path: shutil.copytree(tiny, path),
        "HuggingFaceTB/SmolLM2-135M-Instruct": lambda path: shutil.copytree(tiny, path),
        "openai/whisper-tiny": save_whisper,
        "HuggingFaceTB/SmolVLM-256M-Instruct": lambda path: save_vision("idefics3", path),
        "sentence-transformers/all-MiniLM-L6-v2": lambda path: save_embedder("bert", path),
        "path/or/name/of/the/head": lambda path: save_eagle3(path.mkdir() or path),
        "folder/or/hub/name": lambda path: save_adapter(tiny, path, target_modules=["v_proj"]),
        "clip.wav": write_clip,
        "photo.jpg": lambda path: picture().save(path),
        "prompts.txt": lambda path: path.write_text("Why?\nWhere?\n"),
        "prompts.jsonl": lambda path: path.write_text('{"prompt": "Why?"}\n"Where?"\n'),
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", "no-such-compiler")  # a CPU then skips Inductor, which has its tests

    def write(program):
        for name, writer in writers.items():
            if name in program and not (path := tmp_path / name).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                writer(path)

    return write
