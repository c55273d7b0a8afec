"""An engine chooses its Triton cache without the environment, which all threads share."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from triton import knobs
from triton.runtime.cache import FileCacheManager, get_cache_manager

from stepgraph import torch_private
from stepgraph.compile.folders import inductor_folders, kernel_folder, scratch_folder
from tests.engines import greedy, prompts_of, run, small_llm


class UsersManager(FileCacheManager):
    pass


@pytest.fixture
def users_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "user"))
    return tmp_path / "user"


@contextlib.contextmanager
def no_environment_writes():
    with (
        mock.patch.object(os, "putenv", wraps=os.putenv) as putenv,
        mock.patch.object(os, "unsetenv", wraps=os.unsetenv) as unsetenv,
    ):
        yield
    assert putenv.call_args_list + unsetenv.call_args_list == []


def cache_in_use():
    """The folder in which Triton would store a kernel that this thread compiled now."""
    return Path(get_cache_manager("00" * 32).put(b"binary", "kernel.cubin")).parents[1]


def test_each_thread_has_its_own_kernel_folder(tmp_path, users_cache):
    folders = [tmp_path / "first", tmp_path / "second", None]
    barrier = threading.Barrier(len(folders), timeout=60)

    def store_a_kernel(folder):
        with kernel_folder(folder) if folder else contextlib.nullcontext():
            barrier.wait()
            used = cache_in_use()
            barrier.wait()
        return used, cache_in_use()

    with no_environment_writes(), ThreadPoolExecutor(len(folders)) as threads:
        results = list(threads.map(store_a_kernel, folders))
    assert results == [(folder or users_cache, users_cache) for folder in folders]


@pytest.mark.parametrize("chosen_by", ["environment", "knob"])
def test_the_users_cache_manager_is_kept(tmp_path, users_cache, chosen_by):
    with knobs.cache.scope():
        if chosen_by == "knob":
            knobs.cache.manager_class = UsersManager
        else:
            os.environ["TRITON_CACHE_MANAGER"] = f"{__name__}:UsersManager"
        with kernel_folder(tmp_path):
            assert cache_in_use() == tmp_path
        assert type(get_cache_manager("00")) is UsersManager
    assert type(get_cache_manager("00")) is FileCacheManager


def test_inductor_compiles_its_kernels_outside_the_kernel_folder(tmp_path):
    with kernel_folder(tmp_path):
        with inductor_folders():
            assert cache_in_use() == scratch_folder() / "triton"
        assert cache_in_use() == tmp_path


def test_compiling_flex_attention_does_not_move_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    with torch_private.flex_compile_settings():
        os.environ["TRITON_CACHE_DIR"] = str(tmp_path)  # as Inductor does for a GPU kernel
    assert "TRITON_CACHE_DIR" not in os.environ


@pytest.mark.parametrize(
    "config",
    [
        {"mode": 0},
        pytest.param({"mode": 1}, marks=pytest.mark.slow),
        pytest.param({"mode": 3, "compile_sizes": [1]}, marks=pytest.mark.slow),
    ],
    ids=["eager", "stock", "static-sizes"],
)
def test_driving_an_engine_does_not_write_to_the_environment(one_layer, config):
    def public_variables():
        return {name: value for name, value in os.environ.items() if not name.startswith("_")}

    before = public_variables()
    with small_llm(one_layer, compilation_config=config) as llm:
        if config["mode"] == 1:  # stock torch.compile compiles when it first meets a shape
            run(llm, prompts_of(9, 3, seed=1), greedy(3))
        with no_environment_writes():
            run(llm, prompts_of(9, 3), greedy(3))
    assert public_variables() == before
