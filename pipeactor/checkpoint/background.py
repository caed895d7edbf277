"""A save that the ranks write while the training goes on."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from pipeactor.checkpoint import transactions
from pipeactor.checkpoint.format import revisions
from pipeactor.checkpoint.options import SaveOptions
from pipeactor.core.failure import Failure
from pipeactor.errors import PipelineError, StageLost
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.driver import Driver
from pipeactor.transport.codec.payload import pack_tree


def new_save(folder: str, step: int, options: SaveOptions, extra: str = "null") -> m.Save:
    """A request for a new revision. `extra` is JSON."""
    return m.Save(0, folder, revisions.new_name(), step, extra, options)


class BackgroundSave:
    """One save, from the capture of the state until it is the folder's checkpoint or has failed.

    The caller publishes it only when every rank has reported its files written. If a rank is lost
    first, the save is over once the recovery is, which may `redo` it.

    Attributes:
        error: Why it has failed, once it is `over`.
    """

    def __init__(self, driver: Driver, request: m.Save, on_success: Callable[[], None]) -> None:
        self._driver, self.request, self._on_success = driver, request, on_success
        self.error: PipelineError | None = None
        self._settled = False
        self._task = driver.start_task(self._finish())

    @property
    def over(self) -> bool:
        return self._task.done()

    async def wait(self) -> None:
        await asyncio.wait([self._task])

    async def _finish(self) -> None:
        driver = self._driver
        try:
            try:
                sections = await driver.ask(lambda id, _: m.AwaitSave(id))
                failure = next((s for s in sections.values() if not isinstance(s, str)), None)
                payload = pack_tree(None if failure else list(sections.values()))
                await driver.ask(lambda id, _: m.Publish(id), [0], lambda _: payload)
                self._settle(failure and Failure(*failure).error())
            except StageLost as loss:
                await driver.ready()
                self._settle(loss)
        except PipelineError as error:
            self._settle(error)
        except asyncio.CancelledError:  # by the close
            self._settle(driver.error)
            raise

    async def redo(self) -> None:
        """Save again, once a recovery has brought the ranks back to the state that was captured."""
        if self._settled:
            return
        options = SaveOptions.of(self.request)._replace(wait=True)
        request = self.request._replace(revision=revisions.new_name(), options=options)
        try:
            await transactions.save(self._driver, request)
        except StageLost:
            raise
        except PipelineError as error:
            self._settle(error)
        else:
            self._settle(None)

    def _settle(self, error: PipelineError | None) -> None:
        if not self._settled:
            self._settled, self.error = True, error
            if error is None:
                self._on_success()
