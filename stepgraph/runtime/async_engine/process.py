"""The engine's process: it loads the model, runs the loop, and dies with its parent.

python -m stepgraph.runtime.async_engine.process FILE_DESCRIPTOR PARENT_PID
"""

import contextlib
import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

from stepgraph.runtime.async_engine.channel import Channel, packed, unpacked
from stepgraph.runtime.async_engine.messages import ENGINE, Reply
from stepgraph.runtime.executors.worker import exit_with_parent

_SWITCH_SECONDS = 0.0005
"""How long a thread waits for the GIL. Python's 5 ms would be several steps."""
_GC_THRESHOLD = 10_000
"""New objects between collections. One step's deltas would pass Python's 700."""
_FLUSH_SECONDS = 5


def tune_interpreter() -> None:
    """For a process that is ours alone and has loaded everything: the engine's or the server's."""
    gc.collect()
    gc.freeze()  # a collection of every imported module would hold up all streams for 0.2 s
    gc.set_threshold(_GC_THRESHOLD)
    sys.setswitchinterval(_SWITCH_SECONDS)


def main() -> None:
    # A service manager signals every process. The parent finishes its requests, and then ends us.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=exit_with_parent, args=[int(sys.argv[2])], daemon=True).start()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))

    # Importing torch takes seconds, so the lines above come first.
    from stepgraph.runtime.async_engine.loop import failure

    status = 0
    with contextlib.ExitStack() as cleanup:
        try:
            _run(channel, channel.receive(), cleanup)
        except Exception as error:
            channel.send([(ENGINE, 0, failure(error))])
            status = 1
        channel.close(_FLUSH_SECONDS)
    sys.stdout.flush()
    os._exit(status)  # an input thread may be stuck in a download


def _run(channel: Channel, messages: Iterator[Any], cleanup: contextlib.ExitStack) -> None:
    import torch

    from stepgraph.runtime.async_engine.loop import EngineLoop
    from stepgraph.runtime.client import start_executor

    config, code, device = unpacked(next(messages))
    code.register()
    if device is not None:
        torch.cuda.set_device(device)
    executor = start_executor(config)
    cleanup.callback(executor.close)
    executor.collective_rpc("warm_up")  # so that no request waits for the compiler

    tune_interpreter()
    channel.send([(ENGINE, 0, Reply(packed(executor.info)))])
    EngineLoop(executor, channel).run(messages)


if __name__ == "__main__":
    main()
