"""Random spellings of attention, against the reference executor. RANDOM_ATTENTIONS sets how many."""

import contextlib
import os

import pytest
from numpy.testing import assert_allclose

import tailrace as tr
from tests.support.guard_pages import GUARDS, guard_pages
from tests.support.random_attention import AttentionMaker

TOLERANCES = {"float16": 2e-2, "float32": 2e-5, "float64": 1e-11}


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_ATTENTIONS", 24))))
def test_attention_is_fused_and_agrees_with_the_reference(seed, device):
    maker = AttentionMaker(seed)
    graph, y = maker.graph()
    reference, tolerance = tr.Session(graph, compile=False), TOLERANCES[maker.dtype.name]
    answers = [(feeds := maker.feeds(), reference.run(y, feeds)) for _ in range(3)]
    with guard_pages(GUARDS[seed % 2]) if device == "cpu" else contextlib.nullcontext():
        session = tr.Session(graph, device=device)
        for feeds, want in answers:
            assert_allclose(session.run(y, feeds), want, tolerance, tolerance, strict=True)
    plan = session.explain(y, feeds)
    if device == "cpu" and "check that" not in plan:  # many feeds of unlike sizes are not known to agree
        assert ": Attention" in plan and ": MatMul" not in plan
