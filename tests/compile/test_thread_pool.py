import multiprocessing
import subprocess
import sys

import pytest

from stepgraph.compile import thread_pool
from stepgraph.compile.thread_pool import ThreadPool

USED_AT_EXIT = """
import atexit, runpy, sys

@atexit.register
def use():
    print(pool.submit(abs, -1).result(10))
    pool.shutdown()

pool = runpy.run_path(sys.argv[1])["ThreadPool"](1, "test")
"""


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_use_its_parents_pool():
    with ThreadPool(2, "test") as pool:
        context = multiprocessing.get_context("fork")
        child = context.Process(target=lambda: pool.submit(abs, -1).result(10))
        child.start()
        child.join()
    assert child.exitcode == 0


def test_an_atexit_function_can_use_a_pool():
    command = [sys.executable, "-c", USED_AT_EXIT, thread_pool.__file__]
    assert subprocess.check_output(command, text=True, timeout=60) == "1\n"
