"""Preventing a rank from entering a collective that another rank will never enter."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradkeel._compat.dispatch import Call, intercepting, unobserved
from gradkeel._compat.sharding.collectives import ranks_in
from gradkeel._compat.wrappers import Peers
from gradkeel._errors import GradkeelError, explained

_FINISHED, _FAILED, _STOPPED = "has finished", "has failed", "was stopped"
# Most messages fit, and then take one collective instead of two.
_SHORT_BYTES = 256


class OutOfStepError(GradkeelError, RuntimeError):
    """Another rank has failed, or has taken a different path through the user's code."""


class _Wish(NamedTuple):
    """What a rank is about to do, and with which ranks. A finished rank has empty ``ranks``."""

    action: str
    ranks: tuple[int, ...] = ()
    payload: Any = None


class Lockstep:
    """Before each collective, all ranks tell each other what they are about to do.

    Ranks that agree on a collective run it. If no group agrees, the waiting ranks raise
    ``OutOfStepError``. A rank that has finished or failed keeps answering until all ranks have, so
    every rank takes part in the same number of these rounds.

    Attributes:
        rounds: The number of rounds so far. It is the same on all ranks, so it serves as a clock.
    """

    def __init__(self, peers: Peers) -> None:
        self.rank, self.ranks = dist.get_rank(), tuple(dist.get_process_group_ranks(peers.group))
        self.rounds = 0
        self._failure: str | None = None
        self._peers, self._is_agreed = peers, False

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Check each collective in the block. All ranks must enter it."""
        last = _Wish(_FINISHED)
        try:
            with intercepting(self._run):
                yield
        except BaseException as error:
            last = _Wish(
                _STOPPED if isinstance(error, OutOfStepError) else _FAILED, (), explained(error)
            )
            raise
        finally:
            wishes = self._round(last)
            while any(wish.ranks for wish in wishes.values()):
                wishes = self._round(last)
            self._failure = _first_failure(wishes)

    def exchange(self, action: str, ranks: tuple[int, ...], payload: Any = None) -> dict[int, Any]:
        """Wait until these ranks are all about to do the same, and return the payload of each."""
        own = _Wish(action, ranks, payload)
        while not _is_ready(own, wishes := self._round(own)):
            if not any(_is_ready(wish, wishes) for wish in wishes.values()):
                raise OutOfStepError(_why_stuck(wishes))
        return {rank: wishes[rank].payload for rank in ranks}

    def announce(self, call: Call, ranks: tuple[int, ...], payload: Any) -> dict[int, Any]:
        """Exchange payloads in the round for a collective, which must be the next to be called."""
        payloads = self.exchange(_action_of(call), ranks, payload)
        self._is_agreed = True
        return payloads

    def raise_if_any_failed(self) -> None:
        """Raise if any rank failed in the guarded block, so that no rank continues alone."""
        if self._failure:
            raise OutOfStepError(self._failure)

    def _run(self, call: Call) -> Any:
        if ranks := ranks_in(call):
            if not self._is_agreed:
                self.exchange(_action_of(call), ranks)
            self._is_agreed = False
        return call.run()

    def _round(self, own: _Wish) -> dict[int, _Wish]:
        message = pickle.dumps(tuple(own))
        padded = bytearray(
            (message if len(message) <= _SHORT_BYTES else b"").ljust(_SHORT_BYTES, b"\0")
        )
        with unobserved():
            sent = torch.frombuffer(padded, dtype=torch.uint8).to(self._peers.device)
            rows = sent.new_empty(len(self.ranks), _SHORT_BYTES)
            dist.all_gather(list(rows), sent, group=self._peers.group)
            messages = rows.cpu().numpy()
            if messages[:, 0].all():  # No pickle begins with a zero.
                wishes = [_Wish(*pickle.loads(row.tobytes())) for row in messages]
            else:
                wishes = [own] * len(self.ranks)
                dist.all_gather_object(wishes, own, group=self._peers.group)
        self.rounds += 1
        return dict(zip(self.ranks, wishes, strict=True))


def _action_of(call: Call) -> str:
    name = call.operator.name
    # In these collectives, gloo aborts if the ranks' sizes differ. The others allow that.
    if "reduce" in name or "into_tensor" in name or name in ("allgather_base", "broadcast"):
        return f"calls {name} on {sum(tensor.numel() for tensor in call.inputs):,} elements"
    return f"calls {name}"


def _is_ready(wish: _Wish, wishes: dict[int, _Wish]) -> bool:
    return bool(wish.ranks) and all(wishes[rank][:2] == wish[:2] for rank in wish.ranks)


def _why_stuck(wishes: dict[int, _Wish]) -> str:
    if failure := _first_failure(wishes):
        return failure
    one_rank_each = {wish.action: rank for rank, wish in reversed(wishes.items())}
    doings = sorted((rank, action) for action, rank in one_rank_each.items())
    listed = ", while ".join(f"rank {rank} {action}" for rank, action in doings)
    return f"the ranks do not call the same collectives: {listed}"


def _first_failure(wishes: dict[int, _Wish]) -> str | None:
    """Describe the first failure, preferring a rank's own error to one that another caused."""
    found = (
        f"rank {rank} {wish.payload}"
        for action in (_FAILED, _STOPPED)
        for rank, wish in wishes.items()
        if wish.action == action
    )
    return next(found, None)
