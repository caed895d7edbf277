import re

import pytest


@pytest.mark.full
def test_the_equinox_model_fits_a_sine_and_comes_back_whole(run_example):
    printed = run_example("equinox_mlp.py")
    assert float(re.search(r"step 1: loss (\S+)", printed)[1]) > 0.2
    assert float(re.search(r"loss in this process: (\S+)", printed)[1]) < 0.005


@pytest.mark.full
def test_the_flax_model_classifies_new_points_with_its_running_statistics(run_example):
    assert float(re.search(r"accuracy on new points: (\S+)", run_example("flax_nnx.py"))[1]) > 0.95
