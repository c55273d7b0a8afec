"""GPU memory that the ranks of one host map from each other by CUDA IPC, and their barrier.

Kernels store straight into a peer's buffer, so the device decides which bytes cross the link.
"""

import ctypes

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from stepgraph import torch_private
from stepgraph.kernels.collectives import Peers
from stepgraph.kernels.cuda_driver import call_driver
from stepgraph.kernels.gpu import INTERPRETED
from stepgraph.kernels.host_math import round_up

OFFSET_UNIT = tl.constexpr(16)
"""Offsets count these many bytes, so that the compiler knows a peer's pointer to be aligned."""
_LONG_WAIT_NS = tl.constexpr(10**6)
"""Only after so long does a barrier read the host's memory, which is slow."""


class PeerMemory:
    """Owns this rank's buffer, and its mappings of the peers' buffers, which have the same size."""

    def __init__(
        self,
        peers: Peers,
        num_bytes: int,
        device: torch.device,
        timeout_seconds: float,
        aborted: Tensor,
    ) -> None:
        """All ranks of `peers.group` must call it together.

        `aborted` is an int32 in pinned memory. Once it is set, barriers give up waiting.
        """
        self._aborted = aborted
        self._peers = peers
        self._timeout_ns = int(timeout_seconds * 1e9)
        flag_bytes = round_up(peers.size * torch.int64.itemsize, 512)
        # Not from torch's allocator: a handle exports a whole allocation.
        self._address = int(call_driver("cuMemAlloc", flag_bytes + num_bytes))
        storage = torch_private.storage_at(self._address, flag_bytes + num_bytes, device)
        whole = torch.empty(0, dtype=torch.uint8, device=device).set_(storage).zero_()
        self._flags = whole[:flag_bytes].view(torch.int64)
        self.data = whole[flag_bytes:]
        torch.cuda.synchronize(device)  # a peer may store here as soon as it has the handle

        self._addresses: list[int] = []
        try:
            handles = peers.group.all_gather_object(_export(self._address))
            for index, handle in enumerate(handles[peers.first : peers.first + peers.size]):
                self._addresses.append(self._address if index == peers.index else _open(handle))
        except BaseException:  # a joining rank may die here, and this one goes on serving
            self.close()
            raise
        offsets = [(address - self._address) // OFFSET_UNIT.value for address in self._addresses]
        self.offsets = torch.tensor(offsets, dtype=torch.int64, device=device)
        """For `at_peer`: how far each peer's buffer lies from this rank's."""

    def barrier(self) -> None:
        """Queue a wait for all peers. What they stored before theirs is visible after it."""
        group = self._peers.group
        shares_gpu = group.process_groups.nccl is None
        if shares_gpu and not torch.cuda.is_current_stream_capturing():
            group.barrier()  # the kernel would hold the GPU for as long as a peer compiles
        barrier(self._flags, self.offsets, self._aborted, self._peers.index, self._timeout_ns)

    def close(self) -> None:
        """No peer stores here any more once this rank's last barrier has passed."""
        torch.cuda.synchronize(self.data.device)
        for address in self._addresses:
            if address != self._address:
                call_driver("cuIpcCloseMemHandle", address)
        call_driver("cuMemFree", self._address)


def _export(address: int) -> bytes:
    from cuda.bindings import driver

    handle = call_driver("cuIpcGetMemHandle", address)
    return ctypes.string_at(handle.getPtr(), driver.CU_IPC_HANDLE_SIZE)


def _open(exported: bytes) -> int:
    from cuda.bindings import driver

    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), exported, len(exported))
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    try:
        return int(call_driver("cuIpcOpenMemHandle", handle, int(flags)))
    except RuntimeError as error:
        raise RuntimeError(
            f"another rank's GPU memory cannot be mapped ({error}); "
            'all2all_backend="allgather_reducescatter" does without it'
        ) from error


def barrier(flags: Tensor, offsets: Tensor, aborted: Tensor, index: int, timeout_ns: int) -> None:
    _barrier[(1,)](flags, offsets, aborted, index, len(offsets), timeout_ns, num_warps=1)


@triton.jit
def at_peer(ptr: tl.tensor, offsets_ptr: tl.tensor, peer: tl.tensor) -> tl.tensor:
    """The place in a peer's buffer that `ptr` is in this rank's."""
    ITEMS_PER_UNIT: tl.constexpr = 8 * OFFSET_UNIT // ptr.dtype.element_ty.primitive_bitwidth
    return ptr + tl.load(offsets_ptr + peer) * ITEMS_PER_UNIT


@triton.jit(do_not_specialize=["index", "num_peers", "timeout_ns"])
def _barrier(
    # Pointers
    flags_ptr: tl.tensor,  # [num_peers] int64: how many barriers each peer has reached
    offsets_ptr: tl.tensor,  # [num_peers] see `at_peer`
    aborted_ptr: tl.tensor,  # [1] on the host
    # Scalars
    index: tl.tensor,  # this rank's, among the peers
    num_peers: tl.tensor,
    timeout_ns: tl.tensor,
) -> None:
    """The one program raises this rank's flag at every peer, and waits for theirs.

    The count lives on the device, so a graph's replay is a new barrier. Grid: (1,).
    """
    count = tl.load(flags_ptr + index) + 1
    _fence()
    for peer in range(num_peers):
        _signal(at_peer(flags_ptr + index, offsets_ptr, peer), count)
    start = _now()
    peer = 0
    while peer < num_peers:
        waited = _now() - start
        has_arrived = tl.load(flags_ptr + peer, volatile=True) >= count
        is_aborted = tl.load(aborted_ptr, waited >= _LONG_WAIT_NS, 0, volatile=True) != 0
        if has_arrived | is_aborted:
            peer += 1
        elif waited > timeout_ns:  # the peer has died, and nothing else would end the wait
            _trap()
    _fence()


@triton.jit
def _signal(ptr: tl.tensor, value: tl.tensor) -> None:
    """A plain store, since PCIe has no atomics between GPUs."""
    if INTERPRETED:
        tl.store(ptr, value)
    else:
        code: tl.constexpr = "st.relaxed.sys.global.s64 [$1], $2; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l,l", [ptr, value], tl.int32, is_pure=False, pack=1)


@triton.jit
def _fence() -> None:
    if not INTERPRETED:
        code: tl.constexpr = "fence.acq_rel.sys; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _trap() -> None:
    tl.inline_asm_elementwise("trap; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _now() -> tl.tensor:
    return tl.zeros((), tl.int64) if INTERPRETED else globaltimer()
