"""A rank's side of a transaction: prepare, vote, and do as the controller decides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from pipeactor.core.failure import Failure
from pipeactor.core.topology import CALLER
from pipeactor.protocol import messages as m
from pipeactor.transport.codec.payload import Payload, pack_tree
from pipeactor.transport.communicator import Communicator
from pipeactor.transport.mailbox import Key

_DECISION = "decision"
_NO_SCOPE = -1  # a decision must get through after an abort


class Prepared(NamedTuple):
    """What a rank reports, and whether it has a change to commit."""

    result: Any = None
    commit: bool = True


class Transaction(Protocol):
    """One rank's part in a step, a save or a restore."""

    def prepare(self) -> Prepared:
        """Do all that can fail, in a way that `abort` can undo."""

    def commit(self) -> None:
        """Make the change. A rank on which this raises is lost."""

    def abort(self) -> None:
        """Drop whatever `prepare` has made. No rank is still preparing."""


def participate(
    comm: Communicator,
    id: int,
    transaction: Transaction,
    on_error: Callable[[BaseException], Failure | None],
) -> None:
    """Run a transaction. `on_error` gives the failure to report, or None if it is another's."""
    payload: Payload | None = None
    vote: m.Done | m.Failed
    try:
        result, commit = transaction.prepare()
        vote, payload = m.Done(id, commit), None if result is None else pack_tree(result)
    except BaseException as error:
        failure = on_error(error)
        vote = m.Done(id, False) if failure is None else m.Failed(id, failure)
    comm.tell(CALLER, vote, payload)
    # Waiting here keeps later requests from seeing half of a change.
    if comm.take(CALLER, _NO_SCOPE, (_DECISION, id)).commit:
        transaction.commit()
    else:
        transaction.abort()


def on_decision(comm: Communicator, decision: m.Decision) -> None:
    comm.mailbox.put(Key(CALLER, _NO_SCOPE, (_DECISION, decision.id)), decision)
