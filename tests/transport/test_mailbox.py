import asyncio

import pytest

from pipeactor.transport.mailbox import Mailbox

pytestmark = pytest.mark.quick


async def waiting_receiver(mailbox):
    task = asyncio.create_task(mailbox.receive(0, "tag"))
    await asyncio.sleep(0)  # one turn of the loop, in which it begins to wait
    return task


async def test_a_later_receiver_does_not_overtake_one_that_is_being_woken():
    mailbox = Mailbox()
    earlier = await waiting_receiver(mailbox)
    mailbox.put(0, "tag", "first")
    mailbox.put(0, "tag", "second")
    assert await mailbox.receive(0, "tag") == "second"
    assert await earlier == "first"


async def test_a_cancelled_receiver_leaves_its_message_to_the_next_in_line():
    mailbox = Mailbox()
    cancelled, second, third = [await waiting_receiver(mailbox) for _ in range(3)]
    mailbox.put(0, "tag", "first")
    cancelled.cancel()
    mailbox.put(0, "tag", "second")
    assert [await second, await third] == ["first", "second"]
    assert cancelled.cancelled() and not mailbox.awaited()
