import asyncio

import pytest

from pipeactor.transport.mailbox import AbortedError, Key, Mailbox

pytestmark = pytest.mark.quick

KEY = Key(source=0, scope=7, tag="tag")


async def waiting_receiver(mailbox):
    task = asyncio.create_task(mailbox.receive(KEY))
    await asyncio.sleep(0)  # one turn of the loop, in which it begins to wait
    return task


async def test_a_later_receiver_does_not_overtake_one_that_is_being_woken():
    mailbox = Mailbox()
    earlier = await waiting_receiver(mailbox)
    mailbox.put(KEY, "first")
    mailbox.put(KEY, "second")
    assert await mailbox.receive(KEY) == "second"
    assert await earlier == "first"


async def test_a_cancelled_receiver_leaves_its_message_to_the_next_in_line():
    mailbox = Mailbox()
    cancelled, second, third = [await waiting_receiver(mailbox) for _ in range(3)]
    mailbox.put(KEY, "first")
    cancelled.cancel()
    mailbox.put(KEY, "second")
    assert [await second, await third] == ["first", "second"]
    assert cancelled.cancelled() and not mailbox.awaited()


async def test_an_abort_interrupts_its_scope_alone_and_drops_what_comes_late():
    mailbox, later = Mailbox(), KEY._replace(scope=8)
    interrupted = await waiting_receiver(mailbox)
    mailbox.abort(KEY.scope)
    mailbox.put(KEY, "left over")
    mailbox.put(later, "new")
    with pytest.raises(AbortedError):
        await interrupted
    assert await mailbox.receive(later) == "new"
