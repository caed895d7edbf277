import re

import jax
import numpy as np
import pytest

from examples import evolution_strategy


@pytest.mark.full
def test_several_devices_learn_what_one_does():
    alone = evolution_strategy.evolve(jax.devices()[:1], generations=5)
    shared = evolution_strategy.evolve(jax.devices()[:2], generations=5)
    assert len(shared.devices()) == 2
    assert np.abs(alone).max() > 0.1
    np.testing.assert_allclose(shared, alone, atol=1e-4)


@pytest.mark.full
def test_the_script_lowers_the_cost_on_all_devices(capsys):
    evolution_strategy.main()
    before, after = re.fullmatch(r"4 device.* (\S+) -> (\S+)\n", capsys.readouterr().out).groups()
    assert float(after) < float(before) / 5


def test_devices_must_divide_the_population():
    with pytest.raises(ValueError, match="3 devices cannot share 64 pairs"):
        evolution_strategy.evolve(jax.devices()[:3])
