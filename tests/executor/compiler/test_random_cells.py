"""Random recurrent loops, against the reference executor. RANDOM_CELLS=2000 runs more."""

import os

import numpy as np
import pytest

import tailrace as tr
from tests.support.random_cells import RandomCell


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_CELLS", 40))))
def test_plan_agrees_with_the_reference(seed, device):
    cell = RandomCell(seed)
    session, reference = tr.Session(cell.graph, device), tr.Session(cell.graph, compile=False)
    for feeds in cell.feeds():
        for got, want in zip(session.run(cell.outputs, feeds), reference.run(cell.outputs, feeds)):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=2e-4, strict=True)


def test_many_of_them_are_cells():
    cells = map(RandomCell, range(20))
    assert sum("RowLoop" in tr.Session(x.graph).explain(x.outputs, next(x.feeds())) for x in cells) >= 5
