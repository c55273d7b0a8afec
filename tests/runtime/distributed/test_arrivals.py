"""Under torchrun, the first rank decides when a request arrives and when it is aborted."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepgraph import LoRARequest
from tests.engines import DEVICE, complete, greedy, metric, prompts_of, run, small_llm, tokens_of
from tests.runtime.distributed.ranks import TENSORS, torchrun


@pytest.mark.slow
def test_ranks_whose_threads_keep_different_times_agree(tiny, adapters):
    adapter = str(adapters["blocks"].lora_path)
    assert torchrun(2, __name__, json.dumps([str(tiny), adapter])).count("agrees") == 2


def main(folder, adapter):
    rank = int(os.environ["RANK"])
    long, short, other = prompts_of(5, 9, 7)
    lora = {"lora_request": LoRARequest("a", 1, adapter)}
    options = {"enable_lora": True, "max_lora_rank": 20}
    with small_llm(folder, **options) as whole:
        adapted = tokens_of(run(whole, short, greedy(), **lora))
        expected = complete(whole, long, greedy(200)), complete(whole, short, greedy())

    devices = [0, 0] if DEVICE == "cuda" else None
    launched = TENSORS | {"distributed_executor_backend": "external_launcher", "devices": devices}
    with small_llm(folder, **launched, **options) as llm, ThreadPoolExecutor(1) as threads:
        for late_rank in (0, 1):
            before = metric(llm, "generation_tokens")
            long_call = threads.submit(complete, llm, long, greedy(200))
            while metric(llm, "generation_tokens") == before:
                time.sleep(0.001)
            time.sleep(0.1 * (rank == late_rank))
            assert complete(llm, short, greedy()) == expected[1]
            assert tokens_of(run(llm, short, greedy(), **lora)) == adapted
            assert long_call.result() == expected[0]

        # The ranks drop a stream at different points, as a garbage collector would.
        stream = llm.stream(other, greedy(200))
        next(stream)
        if rank == 1:
            stream.close()
        assert complete(llm, short, greedy()) == expected[1]
        stream.close()
        assert complete(llm, short, greedy()) == expected[1]
        assert metric(llm, "num_requests_running") == 0

        # The first rank only sees the other one leave.
        with pytest.raises(RuntimeError, match="rank 1 was given other prompts" if rank else None):
            complete(llm, other if rank else short, greedy())
        print("agrees", flush=True)
        os._exit(0)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
