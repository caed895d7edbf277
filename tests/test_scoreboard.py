"""The scoreboard's comparison can fail, and the docs have a row for each of its models."""

import re

import numpy as np
import pytest

from benchmarks.scoreboard import comparison
from benchmarks.scoreboard.__main__ import ROWS
from tests.support import ROOT

GRADIENT = {"large": np.ones(3), "small": np.full(3, 1e-3)}


def test_the_docs_list_every_model():
    page = (ROOT / "docs/models.md").read_text()
    listed = re.findall(r"^\| ([\w-]+/\w+) \| ([^|]+) \| ([^|]+) \|.* ok \|$", page, re.M)
    assert listed == [(name, each.kind, each.step) for name, each in ROWS.items()]


@pytest.mark.parametrize(
    ("small", "step", "busiest", "fault"),
    [
        (1.00001e-3, "one pass", 0.4, None),
        (1.01e-3, "one pass", 0.4, "differs from one process"),
        (np.nan, "one pass", 0.4, "differs from one process"),
        (1e-3, "whole batch", 0.4, "should be one pass, but the rows mix"),
        (1e-3, "one pass", 0.6, "the cut is lopsided"),
    ],
)
def test_what_fails_a_model(small, step, busiest, fault):
    error = comparison._error(GRADIENT | {"small": np.full(3, small)}, GRADIENT)
    assert comparison.Score(step, "the rows mix", 4, busiest, error).fault("one pass") == fault
