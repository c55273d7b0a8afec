"""A gloo thread that frees a tensor while Python shuts down aborts the process.

That race is rare, so the test checks that none of our groups' threads are left by then.
"""

import pytest

from tests.engines import finish, start_python

RANK = """
    import atexit, os, sys, time
    from pathlib import Path
    import torch.distributed as dist

    def threads():
        return set(os.listdir("/proc/self/task"))

    def name_of(thread):
        return Path("/proc/self/task", thread, "comm").read_text().strip()

    @atexit.register  # runs after the handlers that are registered later
    def report():
        time.sleep(0.5)  # a joined thread can stay listed for a moment
        print(len(ours & threads()))

    from stepgraph.config import EngineConfig
    from stepgraph.runtime.distributed.topology import join_ranks

    rank, store, ending = sys.argv[1:]
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=int(rank), world_size=2)
    launched = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}
    before = threads()
    ranks = join_ranks(EngineConfig.from_arguments({"model": "unread"} | launched)).replica_group
    assert ranks.all_reduce_max([int(rank)]) == [1]
    # By name, because other libraries, such as the CUDA driver, start threads too.
    ours = {x for x in threads() - before if name_of(x) == "pt_gloo_runloop"}
    assert ours
    if ending == "destroys":
        dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["returns", "destroys"])
def test_gloo_threads_end_before_python_shuts_down(tmp_path, ending):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [start_python(RANK, rank, tmp_path / "store", ending, **environment) for rank in (0, 1)]
    for output, errors in map(finish, ranks):
        assert output == "0\n"
        assert "Traceback" not in errors
