import pytest

from tests.transport.ends import End


@pytest.fixture
async def ends():
    ends = End(0), End(1)
    for end in ends:
        end.channel.add_peers({rank: other.channel.address for rank, other in enumerate(ends)})
    yield ends
    for end in ends:
        end.channel.close()
        end.channel.bulk.join(10)
