"""Whether data-parallel replicas still have the same weights.

Ranks leave their checksums in torch.distributed's key-value store, and look for the others' at
later steps. No rank waits for another, so any of them may lack a monitor.
"""

import zlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradkeel._compat.modules import replicated_by
from gradkeel._compat.wrappers import collectives_so_far, default_store
from gradkeel._distributed import is_distributed, is_elsewhere
from gradkeel._tracing import find_wrappers
from gradkeel.monitor._arrays import Floats, Mask, has_any
from gradkeel.monitor.collect.layers import Layers
from gradkeel.monitor.collect.sample import Batches, Collector, Inbox, Sample
from gradkeel.monitor.collect.subsample import Subsample, read_weights

_STEPS_IN_A_ROUND = 25
# Each rank reuses this many keys, so a rank that is farther behind is not compared.
_KEPT_ROUNDS = 16
_STEPS_BETWEEN_POLLS = 3
# Beyond this many, only the first replica compares itself with all the others.
_MAX_PEERS = 8
_ELEMENTS = 64
_SUMS = "norm", "l1"
# Other processors round differently.
_SUM_TOLERANCE, _ELEMENT_TOLERANCE = 1e-6, 1e-5

# How many monitors of each model have begun after the same number of collectives. Counting all
# of a process's would go wrong once a rank has had one that the others lacked.
_made: Counter[str] = Counter()


@dataclass
class _Peer:
    """Another rank.

    Attributes:
        shares: The layers that DDP or a device mesh replicates on it.
        may_share: Plain layers with no DDP around them. They are replicas if they start the same.
        next_round: The one to compare next.
        distances: The relative ones that the last comparison found.
    """

    shares: Mask
    may_share: Mask
    next_round: int = 0
    distances: Floats | None = None


class Replicas(Collector):
    """Adds ``replica_distance`` and ``replica_ranks``, while any layer differs."""

    def __init__(self, layers: Layers, frequency: int) -> None:
        super().__init__(layers)
        self._layers, self._steps = layers, 0
        self._prefix = f"gradkeel/replicas/{zlib.crc32(repr(layers.names).encode()):x}-{frequency}"
        self._peers: dict[int, _Peer] = {}
        self._unposted: list[tuple[int, Inbox, dict[str, Floats], Subsample]] = []
        self._own: dict[int, NDArray[np.float32]] = {}
        self._verdict: dict[str, Any] = {}

    def see_weights(self) -> None:
        step, self._steps = self._steps, self._steps + 1
        if not (dist.is_available() and dist.is_initialized()):
            return
        if step == 0:
            wrappers = find_wrappers(self._layers.model) if dist.get_world_size() > 1 else []
            self._peers = _find_peers(self._layers, wrappers)
            group = wrappers[0].process_group if wrappers else None
            _made[key := f"{self._prefix}-{collectives_so_far(group)}"] += 1
            self._prefix = f"{key}-{_made[key]}"
        if not self._peers:
            return
        number, phase = divmod(step, _STEPS_IN_A_ROUND)
        if phase == 0:
            inbox, params = Inbox(), self._layers.params
            elements = Subsample(inbox, params, range(len(params)), _ELEMENTS)
            self._unposted.append((number, inbox, read_weights(inbox, params), elements))
        try:
            while self._unposted and self._unposted[0][1].has_arrived():
                self._post(*self._unposted.pop(0))
            if phase % _STEPS_BETWEEN_POLLS == 1:
                self._poll(is_overdue=phase > _STEPS_IN_A_ROUND // 2)
        except dist.DistError:  # The rank that hosts the store has finished.
            self._peers = {}

    def _key(self, rank: int, number: int) -> str:
        # The first round keeps its key, because it tells which ranks are replicas.
        return f"{self._prefix}/{rank}/{number and 1 + number % _KEPT_ROUNDS}"

    def _post(self, number: int, inbox: Inbox, sums: dict[str, Floats], own: Subsample) -> None:
        inbox.wait()
        record = np.zeros((len(self._layers.names), len(_SUMS) + _ELEMENTS), np.float32)
        with np.errstate(over="ignore"):
            record[:, : len(_SUMS)] = np.transpose([sums[name] for name in _SUMS])
            for layer, start, count in zip(own.layers, own.starts, own.counts, strict=True):
                record[layer, len(_SUMS) :][:count] = own.values[start : start + count]
        self._own = {x: y for x, y in self._own.items() if not 0 < x <= number - _KEPT_ROUNDS}
        self._own[number] = record
        data: Any = number.to_bytes(8, "little") + record.tobytes()
        default_store().set(self._key(dist.get_rank(), number), data)

    def _poll(self, is_overdue: bool) -> None:
        store = default_store()
        for rank, peer in self._peers.items():
            while (number := min((x for x in self._own if x >= peer.next_round), default=-1)) >= 0:
                # A key is never deleted, so get() will not wait for it.
                if not store.check([key := self._key(rank, number)]):
                    break
                data = store.get(key)
                if (theirs := int.from_bytes(data[:8], "little")) < number:
                    break
                peer.next_round = number + 1
                if theirs == number:
                    _compare(peer, self._own[number], data[8:], is_first=number == 0)
        # An alert should name all ranks that differ, so it waits a little for slow ones.
        rounds = {peer.next_round for peer in self._peers.values()}
        if len(rounds) == 1 or is_overdue:
            self._verdict = _verdict(self._peers)

    def see_ending(self, sample: Sample, batches: Batches) -> None:
        sample.late_columns |= self._verdict


@np.errstate(all="ignore")
def _compare(peer: _Peer, own: NDArray[np.float32], data: bytes, is_first: bool) -> None:
    ours = own.astype(float)
    theirs = np.frombuffer(data, np.float32).reshape(own.shape).astype(float)
    is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    gaps = np.where(is_same, 0, np.abs(ours - theirs))
    sizes = np.nan_to_num(np.maximum(np.abs(ours), np.abs(theirs)), nan=0, posinf=0)
    tiny, sums, elements = np.finfo(float).tiny, slice(len(_SUMS)), slice(len(_SUMS), None)
    of_sums = (gaps[:, sums] / (sizes[:, sums] + tiny)).max(axis=1)
    of_elements = np.hypot.reduce(gaps[:, elements], 1) / (
        np.hypot.reduce(sizes[:, elements], 1) + tiny
    )
    differs = ~((of_sums <= _SUM_TOLERANCE) & (of_elements <= _ELEMENT_TOLERANCE))
    if is_first and not has_any(differs & peer.may_share):
        peer.shares = peer.shares | peer.may_share
    distances = np.nan_to_num(np.maximum(of_sums, of_elements), nan=1, posinf=1)
    peer.distances = np.where(differs & peer.shares, distances, 0)


def _verdict(peers: dict[int, _Peer]) -> dict[str, Any]:
    found = {rank: x.distances for rank, x in peers.items() if x.distances is not None}
    if not (found := {rank: distances for rank, distances in found.items() if has_any(distances)}):
        return {}
    table, ranks = np.array(list(found.values())), np.array(list(found))
    words = [_describe(ranks[differs].tolist()) for differs in (table > 0).T]
    return {"replica_distance": table.max(axis=0), "replica_ranks": np.array(words)}


def _describe(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:_MAX_PEERS]))
    more = f" and {len(ranks) - _MAX_PEERS} more" if len(ranks) > _MAX_PEERS else ""
    plural = "s" if len(ranks) > 1 else ""
    return f"rank{plural} {shown}{more} differ from the weights on rank {dist.get_rank()}"


def _find_peers(layers: Layers, wrappers: list[DistributedDataParallel]) -> dict[int, _Peer]:
    rank, world = dist.get_rank(), dist.get_world_size()
    if world == 1:
        return {}
    wrapped = {
        id(param): ranks
        for wrapper in wrappers
        for ranks in [dist.get_process_group_ranks(wrapper.process_group)]
        for param in replicated_by(wrapper)
    }
    shares = np.zeros((world, len(layers.params)), dtype=bool)
    for layer, param in enumerate(layers.params):
        shares[wrapped.get(id(param)) or _replicas_in_mesh(param), layer] = True
    may_share = np.array([not (wrappers or is_distributed(x)) for x in layers.params])
    ranks = (
        list(range(world)) if has_any(may_share) else np.flatnonzero(shares.any(axis=1)).tolist()
    )
    if len(ranks) > _MAX_PEERS and rank != ranks[0]:
        ranks = [ranks[0], ranks[(ranks.index(rank) + 1) % len(ranks)]]
    return {other: _Peer(shares[other], may_share) for other in ranks if other != rank}


def _replicas_in_mesh(param: Tensor) -> list[int]:
    if not is_distributed(param) or is_elsewhere(param):
        return []
    places = zip(param.placements, param.device_mesh.get_coordinate() or (), strict=True)
    index = tuple(slice(None) if placement.is_replicate() else place for placement, place in places)
    return param.device_mesh.mesh[index].flatten().tolist()
