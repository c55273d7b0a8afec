"""A `worker_extension_cls`. Importing it in a new rank sets the fault that the environment names.

The variable holds a rank, the stage at which it fails, and "kill", "freeze" or "raise". With
"linger" it loses its connections a second before it is killed, as a process with a GPU does. With
"wait" it is stuck, and still sends heartbeats.
"""

import itertools
import os
import signal
import time

import torch.distributed as dist

from stepgraph.compile.counters import compilation_counter
from stepgraph.kernels.collectives import process_groups
from stepgraph.kernels.moe.expert_parallel import ExpertExchange
from stepgraph.runtime.assembly import phases
from stepgraph.runtime.elastic.commands import ElasticCommands
from stepgraph.runtime.elastic.groups import Roster, abort_groups

VARIABLE = "STEPGRAPH_TEST_FAULT"
# A function, and the number of calls that pass before the fault.
STAGES = {
    "build": (phases, "make_runner", 0),
    "connect": (Roster, "connect", 0),
    "connected": (ElasticCommands, "_use", 0),
    "copy": (dist, "recv", 9),
    "forward": (ExpertExchange, "combine", 1),
}


class Extension:
    def compilations(self):
        return vars(compilation_counter)


def _set_fault(rank, stage, kind):
    owner, name, num_passing = STAGES[stage]
    original = getattr(owner, name)
    calls = itertools.count()
    own_rank = []
    plan_engine = phases.plan_engine

    def noting_rank(config, cleanup, topology, template):
        own_rank.append(topology.rank)
        return plan_engine(config, cleanup, topology, template)

    def failing(*arguments, **keywords):
        if own_rank == [int(rank)] and next(calls) == num_passing:
            if kind == "raise":
                raise MemoryError("no room")
            if kind == "wait":
                time.sleep(1000)
            if kind == "linger":
                abort_groups(process_groups)
                time.sleep(1)
            os.kill(os.getpid(), signal.SIGSTOP if kind == "freeze" else signal.SIGKILL)
        return original(*arguments, **keywords)

    phases.plan_engine = noting_rank
    setattr(owner, name, failing)


if fault := os.environ.get(VARIABLE):
    _set_fault(*fault.split())
