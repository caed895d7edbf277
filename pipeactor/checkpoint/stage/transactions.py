"""A rank's side of the transactions that save and restore, and its thread for background saves."""

from __future__ import annotations

import concurrent.futures
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeactor.checkpoint.options import SaveOptions
from pipeactor.checkpoint.stage.checkpointer import StageCheckpointer
from pipeactor.core.failure import Failure
from pipeactor.core.topology import CALLER
from pipeactor.errors import CheckpointError
from pipeactor.protocol import messages as m
from pipeactor.protocol.commit import Prepared
from pipeactor.runtime.stage.session import Session, done
from pipeactor.transport.codec.payload import Payload, unpack_tree
from pipeactor.transport.collectives import agreement
from pipeactor.transport.collectives.agreement import Vote
from pipeactor.transport.collectives.team import complete


class SaveThread:
    """The thread that writes a background save. It runs its jobs in order, and answers itself."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "pipeactor-save")
        self._last: list[concurrent.futures.Future[None]] = []
        self._section: str | Failure = ""

    def submit(self, job: Callable[[], None]) -> None:
        self._last = [self._thread.submit(job)]

    def wait(self) -> None:
        concurrent.futures.wait(self._last)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def begin(
        self,
        session: Session,
        save: m.Save,
        checkpoints: StageCheckpointer,
        write: Callable[[], str],
    ) -> None:
        def job() -> None:
            try:
                self._section = write()
            except BaseException as error:
                self._section = Failure.of(error, session.rank, session.topology)

        self._save, self._checkpoints = save, checkpoints
        self.submit(job)

    def report(self, session: Session, request: m.AwaitSave, _: Any) -> None:
        """A failure is an answer like any other, so that the caller waits for all the ranks."""

        def job() -> None:
            section = self._section
            session.comm.tell(
                *done(request, section if isinstance(section, str) else tuple(section))
            )

        self.submit(job)

    def publish(self, session: Session, request: m.Publish, payload: Payload) -> None:
        sections, save, checkpoints = unpack_tree(payload), self._save, self._checkpoints

        def job() -> None:
            try:
                checkpoints.discard(save) if sections is None else checkpoints.publish(
                    save, sections
                )
            except BaseException as error:
                failure = Failure.of(error, session.rank, session.topology)
                try:
                    checkpoints.discard(save)
                finally:
                    session.comm.tell(CALLER, m.Failed(request.id, failure))
            else:
                session.comm.tell(*done(request))

        self.submit(job)


@dataclass
class SaveTransaction:
    """A save. Rank 0 looks after the folder, so the caller need not see it.

    Renaming the manifest can fail, so it is the last part of preparing, and leaves nothing to
    commit. An abort deletes the new files, unless they have become the checkpoint. A background
    save prepares by copying the state, and its commit hands that to the `writer`.
    """

    session: Session
    request: m.Save
    checkpoints: StageCheckpointer
    writer: SaveThread
    _write: Callable[[], str] | None = None

    def prepare(self) -> Prepared:
        session, request, team = self.session, self.request, self.session.team("all")
        if session.rank == 0:
            self.checkpoints.begin(request)
        complete(agreement.barrier(team))
        if not SaveOptions.of(request).wait:
            self._write = self.checkpoints.capture(session, request)
            return Prepared()
        complete(team.send(self.checkpoints.write(session, request), 0, "parts"))
        if session.rank == 0:
            parts = [complete(team.recv(rank, "parts")) for rank in range(team.size)]
            self.checkpoints.publish(request, parts)
        return Prepared()

    def commit(self) -> None:
        if self._write is not None:
            self.writer.begin(self.session, self.request, self.checkpoints, self._write)

    def abort(self) -> None:
        if self.session.rank == 0:
            self.checkpoints.discard(self.request)


@dataclass
class RestoreTransaction:
    """A restore. Every rank reads and checks its arrays, and holds them until the decision."""

    session: Session
    request: m.Restore
    checkpoints: StageCheckpointer
    _apply: Callable[[], None] | None = None

    def prepare(self) -> Prepared:
        session, vote, found = self.session, Vote(["restore"]), None
        try:
            found, lacking, self._apply = self.checkpoints.read(session, self.request)
            vote.value = found.revision if found else ""
        except Exception as error:  # the lowest rank's error names the first leaf that is wrong
            vote.failure = session.fail(error)
        if len(set(session.agree("all", vote))) > 1 or self._apply is None:
            raise CheckpointError(
                f"the ranks found different checkpoints in {self.request.folder}: either it is not "
                "the same folder for all, or another program has just saved into it"
            )
        if found is None:
            return Prepared(None, commit=False)
        self.checkpoints.require_same_base(session, self.request, found)
        is_whole = not found.trainable_only
        return Prepared((found.revision, found.step, json.dumps(found.extra), is_whole, lacking))

    def commit(self) -> None:
        assert self._apply is not None
        self._apply()

    def abort(self) -> None:
        pass
