import pytest


@pytest.mark.full
def test_the_last_rank_gets_every_batch_squared_and_in_order(run_example):
    assert run_example("send_recv.py").splitlines() == [
        f"the squares of 1 to {n} add up to {n * (n + 1) * (2 * n + 1) // 6}" for n in range(1, 5)
    ]
