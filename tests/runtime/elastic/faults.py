"""A `worker_extension_cls`. Importing it in a new rank sets the fault that the environment names.

The variable holds a rank, the stage at which it fails, and "kill", "freeze" or "raise".
"""

import itertools
import os
import signal

import torch.distributed as dist

from stepgraph.compile.counters import compilation_counter
from stepgraph.kernels.moe.expert_parallel import ExpertExchange
from stepgraph.runtime.assembly import phases
from stepgraph.runtime.elastic.commands import ElasticCommands
from stepgraph.runtime.elastic.groups import Roster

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
            os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        return original(*arguments, **keywords)

    phases.plan_engine = noting_rank
    setattr(owner, name, failing)


if fault := os.environ.get(VARIABLE):
    _set_fault(*fault.split())
