"""Long phases show on standard error, and short ones do not."""

import threading
import time

import huggingface_hub
import pytest

from stepgraph.config.hub import HubAccess
from stepgraph.models.loading import progress
from stepgraph.models.loading.hub import HubRepository
from tests.engines import DEVICE, engine_of, small_llm


@pytest.fixture
def wait_to_show(monkeypatch, capsys):
    """A stand-in for slow work. It lasts until standard error has the text."""
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.01)

    def wait(text):
        deadline = time.monotonic() + 10
        while text not in capsys.readouterr().err:
            assert time.monotonic() < deadline, f"{text!r} never showed"
            time.sleep(0.01)

    return wait


def test_a_short_phase_is_silent_and_leaves_no_thread(capsys):
    with pytest.raises(KeyboardInterrupt), progress.status_line("Working"):
        raise KeyboardInterrupt
    assert capsys.readouterr().err == ""
    assert not any("status line" in thread.name for thread in threading.enumerate())


def test_a_slow_download_shows(wait_to_show, monkeypatch, tmp_path):
    def download(name, filename, **options):
        wait_to_show("Downloading model.safetensors of some/model: 00:0")
        return tmp_path / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert (
        HubRepository("some/model", None, HubAccess()).find("model.safetensors").parent == tmp_path
    )


def test_a_slow_warmup_shows(llm, wait_to_show, monkeypatch):
    shown = []
    text = "Compiling kernels and capturing CUDA graphs"
    monkeypatch.setattr(engine_of(llm).core, "warm_up", lambda: shown.append(wait_to_show(text)))
    llm.warmup()
    assert shown


@pytest.mark.slow
def test_only_a_cold_start_says_that_it_compiles(tiny, tmp_path, capsys):
    for count in (1, 0):
        small_llm(tiny, compilation_config={"mode": 3, "cache_dir": tmp_path}).close()
        errors = capsys.readouterr().err
        assert errors.count("Compiling the model (later starts reuse the result): 00:00") == count


@pytest.mark.slow
def test_only_the_first_rank_shows_progress(tiny, capfd):
    with small_llm(tiny, data_parallel_size=2, devices=[0, 0] if DEVICE == "cuda" else None) as llm:
        assert repr(llm).endswith("data_parallel_size=2>")
    assert capfd.readouterr().err.count("Loading weights:   0%") == 1
