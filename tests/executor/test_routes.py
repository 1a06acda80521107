"""The way that the interpreter finds for a node does not depend on what the process has run before."""

import subprocess
import sys

from tests.support.paths import ROOT

FIRST_RUN = """
import numpy as np, tailrace as tr
from tailrace.graph.apply import apply
from tests.support.gpu_harness import AbsentGpu

with tr.Graph() as graph:
    x = tr.placeholder("int32", [4])
    (kept,) = apply("TFText>RoundRobinGenerateMasks", 2, [x], [np.int64([0, 3, 4])])
print(AbsentGpu().session(graph, compile=False).run(kept, {x: np.int32([5, 6, 7, 8])}).tolist())
"""


def test_a_lowering_to_cpu_code_that_is_not_yet_imported_is_left_to_the_host():
    printed = subprocess.check_output([sys.executable, "-c", FIRST_RUN], cwd=ROOT, text=True)
    assert printed.strip() == "[True, True, False, True]"
