"""The model runner: one step on the device, as CUDA graphs or eagerly."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from stepgraph.compile.fork_server import ForkServer
from stepgraph.graphs.dispatch import GraphDispatcher
from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.batch import Batch, SlotState
from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.step.speculation_reference import QueryRange
from stepgraph.models.loading.progress import status_line
from stepgraph.runtime.runner.packet import Packet
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.transfer import DeviceEvent, PinnedRing
from stepgraph.runtime.runner.variants import ModelVariant, variant_for
from stepgraph.runtime.scheduler.step import Step


class Head(Protocol):
    """A task's work on the device after the forward. It must end by committing the step."""

    levels: list[int]
    """Sampler levels (see sampling/stage.py), rising. Each has its own graphs. Pooling has one."""
    profiled_level: int | None
    """The level to run when memory is profiled. None if the head needs little."""

    def level(self, slots: np.ndarray) -> int:
        """The level of a step that runs these slots."""

    def run(self, hidden: Tensor, key: StepKey, level: int) -> None:
        """`hidden` is [num_rows * decode_query_len, hidden_size]: each row's last tokens."""


class StepDrafting(Protocol):
    """A drafter's work on the device. A verify step that is one graph includes it."""

    is_in_step: bool
    """Whether the step that was last prepared does. If not, the drafter launches it itself."""

    def draft(self, key: StepKey) -> None:
        """Before the forward."""

    def after_verify(self, key: StepKey) -> None:
        """After the head."""


class BatchDescriptor(NamedTuple):
    """What decides a step's graphs. The maximum of each field over several ranks serves all."""

    is_busy: int
    num_tokens: int = 0
    num_rows: int = 0
    has_prefill: int = 0
    decode_query_len: int = 1
    sampler_level: int = 0
    separate_sampler: int = 0  # the sampler must be a graph of its own
    variant: int = 0
    shares_prefixes: int = 0
    needs_all_hidden_states: int = 0


class StepGraphs(NamedTuple):
    """The calls that queue a step: graph replays, or the eager work where there is no graph."""

    forward: Callable[[], None]
    sample: Callable[[], None] | None = None  # None if `forward` is the whole step


class ModelRunner:
    """Owns the order of a step's device work: its inputs, the forward and the head.

    `_run` is that work. A CUDA graph is a capture of `_run` for one `StepKey`.
    """

    def __init__(
        self,
        variants: Sequence[ModelVariant],
        head: Head,
        platform: Platform,
        packet: Packet,
        state: SlotState,
        buffers: StepBuffers,
        graphs: GraphDispatcher,
        max_over_replicas: Callable[[Sequence[int]], list[int]] | None = None,
        skips_repeats: bool = False,
        drafting: StepDrafting | None = None,
        input_builders: Sequence[Callable[[Batch], None]] = (),
        step_hooks: Sequence[Callable[[], None]] = (),
        split_forward: Callable[[StepKey, Tensor, Batch], Tensor] | None = None,
    ) -> None:
        """`max_over_replicas` is for replicas that share experts, and so run the same graphs.

        With `skips_repeats`, one of each kind of layer is enough to load a step's kernels.
        `input_builders` queue device work on each step's batch, in its graph before the forward.
        `step_hooks` run on the host before each step, also one of padding for other replicas.
        `split_forward` runs the model for a key that is `split`.
        """
        self.variants = variants
        self.head = head
        self.state = state
        self.buffers = buffers
        self.graphs = graphs
        self.device = buffers.sampled.device
        self._platform = platform
        self._packet = packet
        self._max_over_replicas = max_over_replicas
        self._skips_repeats = skips_repeats
        self._drafting = drafting
        self._input_builders = input_builders
        self._step_hooks = step_hooks
        self._split_forward = split_forward
        self._sampled_on_host = PinnedRing(buffers.sampled, buffers.limits.max_steps_in_flight)

    def prepare(
        self, step: Step, separate_sampler: bool, needs_all_hidden_states: bool
    ) -> StepGraphs:
        """Find or capture the step's graphs, and send its packet.

        With `separate_sampler`, the host can work between the forward and the sampler.
        """
        batch = BatchDescriptor(
            is_busy=True,
            num_tokens=step.num_tokens,
            num_rows=len(step.slots),
            has_prefill=step.num_decodes < len(step.slots),
            decode_query_len=step.decode_query_len,
            sampler_level=self.head.level(step.slots),
            separate_sampler=separate_sampler,
            variant=variant_for(self.variants, step),
            shares_prefixes=step.prefix_plan is not None,
            needs_all_hidden_states=needs_all_hidden_states,
        )
        graphs = self._graphs_for(self._agree_on(batch))  # a capture overwrites the packet
        if self._drafting:
            self._drafting.is_in_step = step.decode_query_len > 1 and graphs.sample is None
        self._packet.send(step)
        self.buffers.prefixes.send(step.prefix_plan)
        return graphs

    def fetch_tokens(self, step: Step) -> np.ndarray:
        """Queue the copy of the step's tokens, and return the array that it will fill."""
        return self._sampled_on_host.fetch(len(step.slots) * step.decode_query_len)

    def run_dummy_batch_for_peers(self, is_busy: bool) -> bool:
        """Run padding if another replica needs our experts. Returns whether any one is busy."""
        batch = self._agree_on(BatchDescriptor(is_busy))
        if batch.num_tokens:
            graphs = self._graphs_for(batch)
            self._pad_everything()
            graphs.forward()
            if graphs.sample:
                graphs.sample()
        return bool(batch.is_busy)

    def prepare_inputs(self, key: StepKey) -> tuple[Tensor, Batch]:
        """Apply the packet, and build the model's arguments and attention's work lists from it."""
        buffers = self.buffers
        schedule = self._packet.schedule
        tokens = buffers.tokens[: key.num_tokens]
        batch = buffers.batch(key.num_tokens, key.num_rows, key.decode, key.shares_prefixes)
        sample_rows = buffers.sample_rows(key.num_rows, key.decode_query_len)

        self._packet.apply()
        if key.decode_query_len > 1:
            self._platform.prepare_spans(
                schedule, self.state, QueryRange(), tokens, batch, sample_rows
            )
        else:
            last_tokens = buffers.last_token_indices[: key.num_rows]
            self._platform.prepare_inputs(
                schedule, self.state, tokens, batch, sample_rows, last_tokens
            )
        if buffers.states:
            work = buffers.states.work(key.num_tokens, key.num_rows, key.decode)
            buffers.states.prepare(self._platform, batch.rows, work)
        for build_input in self._input_builders:
            build_input(batch)
        return tokens, batch

    def dummy_run(self, key: StepKey) -> None:
        """Run a step of padding: the real path, with no effect but to load what it needs."""
        self._pad_everything()
        self._run(key)

    def warm_up(self, separate_sampler: bool) -> None:
        """Capture every graph, and compile the kernels of the steps that have none."""
        policy = self.graphs.policy
        levels = self.head.levels
        self._pad_everything()
        keys = self._in_each_variant(policy.all_keys(levels, separate_sampler))
        self.graphs.capture_missing(keys, self._run, self._load_kernels)
        for key in self._in_each_variant(policy.ungraphed_warmup_keys(levels)):
            self._load_kernels(key)

    def precompile(self, server: ForkServer) -> None:
        """Compile the Triton kernels of every step on all cores. Call it before any request."""
        from stepgraph.compile.precompile import precompile_kernels  # it needs Triton

        policy = self.graphs.policy
        levels = self.head.levels
        keys = policy.all_keys(levels, separate_sampler=True) + policy.ungraphed_warmup_keys(levels)
        # A whole step adds only the drafter's kernels, which compile on first use.
        halves = [key for key in keys if key.sampler_level is None or not key.num_tokens]

        def run_all() -> None:
            for key in self._in_each_variant(halves):
                self._load_kernels(key)

        self._pad_everything()
        precompile_kernels(run_all, server)
        self.buffers.hidden.zero_()  # it was copied from uninitialized memory

    def abandon_step(self) -> None:
        """Forget a step that was cut short, and let the device finish what it was given."""
        self._packet.discard_writes()
        self.buffers.prefixes.clear()
        DeviceEvent(self.device).wait()

    def _agree_on(self, batch: BatchDescriptor) -> BatchDescriptor:
        """Every step starts here, on all replicas together, so the step hooks run here too."""
        if self._max_over_replicas:
            batch = BatchDescriptor(*self._max_over_replicas(batch))
        if batch.num_tokens:
            for hook in self._step_hooks:
                hook()
        return batch

    def _graphs_for(self, batch: BatchDescriptor) -> StepGraphs:
        keys = self.graphs.policy.keys_for(
            batch.num_tokens,
            batch.num_rows,
            not batch.has_prefill,
            batch.decode_query_len,
            shares_prefixes=bool(batch.shares_prefixes),
            needs_all_hidden_states=bool(batch.needs_all_hidden_states),
            level=batch.sampler_level,
            separate_sampler=bool(batch.separate_sampler),
        )
        if batch.variant:
            keys = tuple(key._replace(variant=batch.variant) for key in keys)
        return StepGraphs(*[self.graphs.find(key) or self._capture(key) for key in keys])

    def _capture(self, key: StepKey) -> Callable[[], None]:
        if not key.graphed:
            return partial(self._run, key)
        self._pad_everything()
        with status_line("Compiling kernels for a CUDA graph"):
            return self.graphs.capture_missing([key], self._run, self._load_kernels)[0]

    def _in_each_variant(self, keys: list[StepKey]) -> list[StepKey]:
        return [key._replace(variant=index) for key in keys for index in range(len(self.variants))]

    def _pad_everything(self) -> None:
        """The buffers too: a sampler that runs alone would sample the last step's rows again."""
        self._packet.clear()
        self.buffers.clear()

    def _load_kernels(self, key: StepKey) -> None:
        """Only for a step of padding, since the hidden states are meaningless."""
        model = self.variants[key.variant].compiled
        with model.skipping_repeats() if self._skips_repeats else contextlib.nullcontext():
            self._run(key)

    def _forward(self, key: StepKey) -> Tensor:
        inputs = self.prepare_inputs(key)
        if key.split:
            assert self._split_forward is not None
            return self._split_forward(key, *inputs)
        return self.variants[key.variant].compiled.forward(*inputs)

    def _run(self, key: StepKey) -> None:
        buffers = self.buffers
        model = self.variants[key.variant].compiled
        last_tokens = buffers.last_token_indices[: key.num_rows]
        is_whole_step = key.num_tokens and key.sampler_level is not None
        drafting = self._drafting if is_whole_step and key.decode_query_len > 1 else None
        if drafting:
            drafting.draft(key)

        if key.last_tokens_only:
            hidden = model.forward_last_tokens(*self.prepare_inputs(key), last_tokens)
            buffers.hidden[: key.num_rows] = hidden
            torch.arange(key.num_rows, out=last_tokens)  # where the sampler now finds them
        elif key.num_tokens:
            hidden = self._forward(key)
            if key.sampler_level is None or buffers.saves_hidden_states:
                buffers.hidden[: key.num_tokens] = hidden
        elif key.decode_query_len > 1:
            hidden = buffers.hidden
        else:
            hidden = torch.index_select(buffers.hidden, 0, last_tokens)

        if key.sampler_level is not None:
            self.head.run(hidden[: key.num_rows * key.decode_query_len], key, key.sampler_level)
        if drafting:
            drafting.after_verify(key)
