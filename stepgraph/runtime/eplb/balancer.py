"""When the load is read and experts move."""

import logging
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from stepgraph.config import EPLBConfig
from stepgraph.metrics import EPLBStats, Metric
from stepgraph.runtime.distributed.topology import Topology
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.eplb.layers import BalancedLayer
from stepgraph.runtime.eplb.load import LoadCounters
from stepgraph.runtime.eplb.mover import BackgroundMover, StagedLayer, stage_layer
from stepgraph.runtime.eplb.policy import rank_loads
from stepgraph.runtime.eplb.transfer import Link, fetch_experts, plan_moves, write_experts
from stepgraph.runtime.runner.transfer import DeviceEvent

logger = logging.getLogger("stepgraph")


class ExpertBalancer(Feature):
    """Owns the layers' placements, and the count of steps by which all their ranks act alike.

    Weights and tables are overwritten in place, behind the steps in flight. So no graph changes,
    and no step sees half of a move.
    """

    def __init__(
        self,
        config: EPLBConfig,
        layers: Sequence[BalancedLayer],
        topology: Topology,
        after_move: Callable[[], None],
    ) -> None:
        """`after_move` is called when a layer's slots have changed."""
        assert topology.eplb_group
        stages = topology.pipeline_group
        self.layers = layers
        self.group = topology.eplb_group
        self.stats = EPLBStats(stage=stages.index if stages else 0)
        self._replica = topology.replica_index
        self._config = config
        self._after_move = after_move
        self._counters = LoadCounters(layers)
        self._mover = BackgroundMover(layers[0].counters.device, self._commit)
        self.last_load: list[np.ndarray] | None = None
        """Each layer's, in the last window."""
        self._restart()

    @property
    def link(self) -> Link:
        """Gloo's second group carries weights, so that they do not hold up a step's messages."""
        config = self._config
        groups = self.group.process_groups
        if groups.nccl and not config.use_async and config.communicator != "torch_gloo":
            return Link(groups.nccl, self.group.index, through_host=False)
        return Link(groups.control, self.group.index, through_host=True)

    def before_every_step(self) -> None:
        """All ranks of the group call it together, also for a step of padding."""
        config = self._config
        num_steps = self._num_steps
        self._num_steps += 1
        if num_steps:
            if config.log_balancedness and num_steps % config.log_balancedness_interval == 0:
                self._log_balancedness(num_steps)
            if num_steps % config.step_interval == 0:
                is_first_window = num_steps <= config.window_size
                self._rebalance(self._origin if is_first_window else self._window_starts.popleft())
            if (num_steps + config.window_size) % config.step_interval == 0:
                self._window_starts.append(self._counters.snapshot())
        if self._mover.is_busy:
            self._mover.advance(self.group, self.link)

    def settle(self) -> None:
        """Drop the moves in the background. All ranks call it between the same two steps."""
        self._mover.cancel()

    def total_load(self) -> list[np.ndarray]:
        """Each layer's by logical expert, since the start or `install`. All ranks call it."""
        return self._counters.load_between(self._origin, self._counters.snapshot(), self.group)

    def move(self, layer: BalancedLayer, old: np.ndarray, new: np.ndarray) -> None:
        """Fill the slots that differ, and change no table. All ranks of the group call it."""
        tensors = layer.tensors()
        write_experts(fetch_experts(plan_moves(old, new), tensors, self.link), tensors)

    def install(self, placements: Sequence[np.ndarray]) -> None:
        """Take these as the layers' placements, and count steps and load anew. No weight moves."""
        self.settle()
        for layer, placement in zip(self.layers, placements, strict=True):
            layer.set_placement(placement, self.group.index, self._replica)
        self._after_move()
        self._restart()

    def on_cache_reset(self) -> None:
        """Sleep and weight updates both start with this."""
        self._mover.release_weights()

    def metrics(self) -> list[Metric]:
        return self.stats.report(self.placed_balancedness())

    def placed_balancedness(self) -> float:
        """What the last window's load would give with the experts where they are now."""
        return self._balancedness(self.last_load) if self.last_load else 1.0

    def close(self) -> None:
        self._mover.close()

    def _restart(self) -> None:
        self._num_steps = 0
        self._origin = self._counters.snapshot()
        self._logged = self._origin
        self._window_starts: deque[Tensor] = deque()

    def _commit(self, staged: StagedLayer) -> None:
        if not staged.num_moves:
            return
        write_experts(staged.fetched, staged.layer.tensors())
        staged.layer.set_placement(staged.placement, self.group.index, self._replica)
        self.stats.moved_experts += staged.num_moves
        self._after_move()

    def _rebalance(self, window_start: Tensor) -> None:
        load = self._counters.load_between(window_start, self._counters.snapshot(), self.group)
        self.last_load = load
        self.stats.windows += 1
        self.stats.balancedness = self._balancedness(load)
        if not self._config.use_async:
            for layer, layer_load in zip(self.layers, load, strict=True):
                self._commit(stage_layer(layer, layer_load, self.link))
                DeviceEvent(layer.counters.device).wait()  # so that one layer is staged at a time
        elif not self._mover.is_busy:  # or else the last layers might never get their turn
            self._mover.add(zip(self.layers, load, strict=True))

    def _log_balancedness(self, num_steps: int) -> None:
        now = self._counters.snapshot()
        load = self._counters.load_between(self._logged, now, self.group)
        self._logged = now
        if self.group.index == 0:
            # Not at INFO, which nobody can turn on in a worker.
            logger.warning("EPLB step %d: balancedness %.3f", num_steps, self._balancedness(load))

    def _balancedness(self, load: Sequence[np.ndarray]) -> float:
        """The ranks' mean load over the busiest one's. Each layer waits for its own busiest."""
        loads = [rank_loads(x.placement, y) for x, y in zip(self.layers, load, strict=True)]
        peak = sum(x.max() for x in loads)
        return float(sum(x.mean() for x in loads) / peak) if peak else 1.0
