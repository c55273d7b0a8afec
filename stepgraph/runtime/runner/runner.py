"""Running one step on the device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepgraph.graphs.dispatch import GraphDispatcher
from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.batch import Batch, SlotState
from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.step.speculation_reference import Span
from stepgraph.runtime.runner.packet import Packet
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.transfer import DeviceEvent, PinnedRing
from stepgraph.runtime.runner.variants import ModelVariant, variant_for
from stepgraph.runtime.sampling.sampler import Sampler
from stepgraph.runtime.scheduler.scheduler import Step


class BatchDescriptor(NamedTuple):
    """What a step needs of its graphs. The largest of each field serves several ranks."""

    is_busy: int
    tokens: int = 0
    rows: int = 0
    prefills: int = 0
    decode_query_len: int = 1
    level: int = 0
    splits: int = 0
    variant: int = 0


class ModelRunner:
    def __init__(
        self,
        variants: Sequence[ModelVariant],
        sampler: Sampler,
        platform: Platform,
        packet: Packet,
        state: SlotState,
        buffers: StepBuffers,
        graphs: GraphDispatcher,
        agree: Callable[[BatchDescriptor], BatchDescriptor] = lambda demand: demand,
    ) -> None:
        """`agree` lets ranks that must run the same graphs settle on them."""
        self.variants, self.sampler, self._platform = variants, sampler, platform
        self._packet, self._state, self.buffers, self.graphs = packet, state, buffers, graphs
        self._outputs, self._agree = (
            PinnedRing(buffers.sampled, buffers.limits.steps_in_flight),
            agree,
        )
        self.arriving = np.zeros(0, np.int32)

    def launch(
        self, step: Step, before: Callable[[], None], host_work: Callable[[], None] | None
    ) -> np.ndarray:
        """Queue a step, and return the array that its places' tokens will arrive in.

        `before` is called between the packet and the forward. `host_work` is done while the
        forward runs, and before the sampler is queued.
        """
        (tokens, rows, decode, width), split = step.shape, host_work is not None
        level, variant = self.sampler.level(step.slots), variant_for(self.variants, step)
        demand = BatchDescriptor(True, tokens, rows, not decode, width, level, split, variant)
        parts = self._parts(self._agree(demand))
        self._packet.send(step)
        before()
        parts[0]()
        if host_work:
            host_work()
        for part in parts[1:]:
            part()
        self.arriving = self._outputs.fetch(len(step.slots) * step.decode_query_len)
        return self.arriving

    def stand_by(self, is_busy: bool) -> bool:
        """In place of a step: run padding if another rank has one. Returns whether any is busy."""
        demand = self._agree(BatchDescriptor(is_busy))
        if demand.tokens:
            parts = self._parts(demand)
            self._pad_everything()
            for part in parts:
                part()
        return bool(demand.is_busy)

    def prepare_inputs(
        self, tokens: int, rows: int, decode: bool, width: int = 1
    ) -> tuple[Tensor, Batch]:
        """Apply the packet, and build the model's arguments from it."""
        buffers, schedule = self.buffers, self._packet.schedule
        ids, batch = buffers.tokens[:tokens], buffers.batch(tokens, rows, decode)
        draws, last = buffers.draws(rows, width), buffers.last_tokens[:rows]
        self._packet.apply()
        if width > 1:
            self._platform.prepare_spans(schedule, self._state, Span(), ids, batch, draws)
        else:
            self._platform.prepare_inputs(schedule, self._state, ids, batch, draws, last)
        return ids, batch

    def dummy_run(self, key: StepKey) -> None:
        """Run a step of padding: the real path, with no effect but to load what it needs."""
        self._pad_everything()
        self._run(key)

    def warm_up(self, needs_host: bool) -> None:
        policy, levels = self.graphs.policy, self.sampler.levels
        self._pad_everything()
        self.graphs.prepare_all(
            self._in_each_variant(policy.all_keys(levels, needs_host)), self._run
        )
        for key in self._in_each_variant(policy.ungraphed_samples(levels)):
            self._run(key)

    def abandon_step(self) -> None:
        """Forget a step that was cut short, and let the device finish what it was given."""
        self._packet.discard_writes()
        DeviceEvent(self.buffers.sampled.device).wait()

    def _parts(self, demand: BatchDescriptor) -> list[Callable[[], None]]:
        shape = demand.tokens, demand.rows, not demand.prefills, demand.decode_query_len
        keys = self.graphs.policy.keys_for(*shape, level=demand.level, split=bool(demand.splits))
        if demand.variant:
            keys = tuple(key._replace(variant=demand.variant) for key in keys)
        return [self.graphs.find(key) or self._prepare(key) for key in keys]

    def _in_each_variant(self, keys: list[StepKey]) -> list[StepKey]:
        return [key._replace(variant=index) for key in keys for index in range(len(self.variants))]

    def _pad_everything(self) -> None:
        """A sampler that is run alone must not find the last step's rows, and draw them again."""
        self._packet.clear()
        self.buffers.clear()

    def _prepare(self, key: StepKey) -> Callable[[], None]:
        if not key.graphed:
            return partial(self._run, key)
        self._pad_everything()
        return self.graphs.prepare_all([key], self._run)[0]

    def _run(self, key: StepKey) -> None:
        buffers = self.buffers
        if key.tokens:
            inputs = self.prepare_inputs(key.tokens, key.rows, key.decode, key.decode_query_len)
            hidden = self.variants[key.variant].forward(*inputs)
            if key.level is None or buffers.keeps_hidden:
                buffers.hidden[: key.tokens] = hidden
        elif key.decode_query_len > 1:
            hidden = buffers.hidden
        else:
            hidden = torch.index_select(buffers.hidden, 0, buffers.last_tokens[: key.rows])
        if key.level is not None:
            self._sample(
                hidden[: key.rows * key.decode_query_len],
                key.decode_query_len,
                key.level,
                key.variant,
            )

    def _sample(self, hidden: Tensor, width: int, level: int, variant: int) -> None:
        buffers, places = self.buffers, len(hidden)
        logits, sampled = buffers.logits[:places], buffers.sampled[:places]
        rows, draws = buffers.rows[: places // width], buffers.draws(places // width, width)
        self.variants[variant].head(hidden, logits)
        self.sampler.sample(logits, draws, level, sampled)
        if width > 1:
            tokens, last = buffers.tokens, buffers.last_tokens
            self._platform.accept_drafts(self._state, rows, tokens, draws, sampled, last)
        else:
            self._platform.commit_step(self._state, rows, draws, sampled)
        self.sampler.report(logits, draws, level)
