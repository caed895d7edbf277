"""The collectives that agree on an error, and those that only copy, such as `all_gather`.

Every collective begins with `agree`, the same small exchange whichever collective it is. So ranks
that disagree, or have a bad argument, all find out before any payload moves.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipeactor.core import checks, trees
from pipeactor.core.failure import Blame, Failure, blame
from pipeactor.errors import MismatchError
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.collectives.team import Team

RIDING_BYTES = 256 << 10
"""A payload rides with the agreement while all ranks' copies together stay below this."""


@dataclass
class Vote:
    """One rank's part in an agreement. `claim` must be the same on all, and all see `value`."""

    claim: list[str]
    value: Any = None
    failure: Failure | None = None

    @contextlib.contextmanager
    def checking(self, team: Team) -> Iterator[None]:
        """Turn a bad argument into this rank's failure, which every rank will raise."""
        try:
            with blame(self.claim[0], argument=True):
                yield
        except Blame as error:
            self.failure, self.value = team.failure(error), None


async def max_reduce(
    team: Team, tag: Any, status: tuple[int, ...] = (), value: Any = None
) -> tuple[tuple[int, ...], list[Any]]:
    """The greatest of each entry of the ranks' `status`, in log2(size) rounds.

    A small `value` rides along to all ranks, and those come back by rank. Nothing else may use
    `tag`.
    """
    rank, size, count = team.rank, team.size, len(status)
    values = [value]  # of this rank and those after it
    while (reach := len(values)) < size:
        skeleton, leaves = trees.flatten(values[: size - reach])
        ours = trees.Flat(skeleton, [*status, *leaves])
        skeleton, leaves = await team.exchange(
            ours, (rank - reach) % size, (rank + reach) % size, tag
        )
        status = tuple(map(max, status, leaves))
        values += trees.unflatten(trees.Flat(skeleton, leaves[count:]))
    return status, values[size - rank :] + values[: size - rank]


async def agree(team: Team, tag: Any, vote: Vote) -> list[Any]:
    """Every rank's value. If any failed, all raise the failure of the lowest such rank.

    The ranks exchange four integers. A traceback or a claim travels only if those show a fault.
    """
    claim, failed = "\n".join(vote.claim), vote.failure is not None
    digest = int.from_bytes(hashlib.sha256(claim.encode(errors="replace")).digest()[:7])
    ours = (failed * (team.size - team.rank), failed and claim == "agree", digest, -digest)
    status, values = await max_reduce(team, (tag, "vote"), ours, vote.value)
    first_failed, left_block, highest, minus_lowest = status
    if first_failed:
        details = vote.failure and tuple(vote.failure)
        details = await _pass_on(team, (tag, "failure"), details, team.size - first_failed)
        error = Failure(*details).error()
        # A rank that left an agree() block early has voted for the ranks still inside it.
        vars(error)["_ends_block"] = claim != "agree" and left_block
        raise error
    if highest != -minus_lowest:
        _, claims = await max_reduce(team, (tag, "claims"), value=claim)
        other = next(rank for rank, theirs in enumerate(claims) if theirs != claims[0])
        sides = (team.members[0], team.members[other])
        raise MismatchError(_difference(sides, claims[0].split("\n"), claims[other].split("\n")))
    return values


def _difference(ranks: Sequence[int], first: list[str], second: list[str]) -> str:
    if first[0] != second[0]:
        return f"rank {ranks[0]} called {first[0]}, but rank {ranks[1]} called {second[0]}"
    lines = itertools.zip_longest(first, second, fillvalue="nothing more")
    ours, theirs = next(pair for pair in lines if pair[0] != pair[1])
    return f"in {first[0]}, rank {ranks[0]} has {ours}, but rank {ranks[1]} has {theirs}"


def _ride(team: Team, tree: Any) -> tuple[Any, ...]:
    """`(tree,)` if it is small enough to ride, else `()`. Raises if it cannot be sent."""
    flat = trees.flatten(tree)
    small = [leaf if _nbytes(leaf) <= payloads.BULK_BYTES else None for leaf in flat.leaves]
    payload = payloads.pack(trees.Flat(flat.skeleton, [leaf for leaf in small if leaf is not None]))
    whole = all(leaf is not None for leaf in small)
    return (tree,) if whole and payload.nbytes * team.size <= RIDING_BYTES else ()


def _nbytes(leaf: Any) -> int:
    plain = isinstance(leaf, trees.ARRAYS) and leaf.dtype != object
    return leaf.nbytes if plain else 0


async def barrier(team: Team) -> None:
    await agree(team, team.new_tag(), Vote(["barrier"]))


async def all_gather(team: Team, tree: Any) -> list[Any]:
    tag, vote = team.new_tag(), Vote(["all_gather"])
    with vote.checking(team):
        vote.value = _ride(team, tree)
    ridden = await agree(team, tag, vote)
    gathered = [value[0] if value else tree for value in ridden]
    if not vote.value:
        for peer in team.others():
            await team.send(tree, peer, tag)
    for peer in team.others():
        if not ridden[peer]:
            gathered[peer] = await team.recv(peer, tag)
    return gathered


async def broadcast(team: Team, tree: Any, root: int) -> Any:
    tag, vote = team.new_tag(), Vote([f"broadcast(root={root})"])
    with vote.checking(team):
        if checks.integer("root", root, 0, team.size) == team.rank:
            vote.value = _ride(team, tree)
    if ridden := (await agree(team, tag, vote))[root]:
        return ridden[0]
    return await _pass_on(team, tag, tree, root)


async def _pass_on(team: Team, tag: Any, tree: Any, root: int) -> Any:
    """The root's tree, by a binomial tree: in each round, everyone who has it passes it on."""
    place, reach = (team.rank - root) % team.size, 1
    while reach < team.size:
        if place < reach and place + reach < team.size:
            await team.send(tree, (team.rank + reach) % team.size, tag)
        elif reach <= place < 2 * reach:
            tree = await team.recv((team.rank - reach) % team.size, tag)
        reach *= 2
    return tree
