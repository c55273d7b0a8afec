import multiprocessing

import pytest

from stepgraph.compile.thread_pool import ThreadPool


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_use_its_parents_pool():
    with ThreadPool(2, "test") as pool:
        context = multiprocessing.get_context("fork")
        child = context.Process(target=lambda: pool.submit(abs, -1).result(10))
        child.start()
        child.join()
    assert child.exitcode == 0
