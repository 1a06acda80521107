"""The form in which graphs are pickled now. tests/release has the older one."""

import copy
import io
import pickle

import numpy as np
import pytest

import tailrace as tr
from tailrace.graph.limits import MAX_NESTING
from tests.support.model_files import MODELS, graph_def, node


def again(thing):
    return pickle.loads(pickle.dumps(thing))


def test_a_pickle_names_no_class_of_ours_but_the_graph():
    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    named, graph = set(), tr.load(MODELS / "objects", "*")
    Noting(io.BytesIO(pickle.dumps((graph, graph.outputs)))).load()
    ours = {name for name in named if not name.startswith("numpy")}
    assert ours == {"tailrace.graph.graph.Graph", "tailrace.graph.graph.member"}


@pytest.mark.parametrize("copied", [again, copy.deepcopy])
def test_tensors_belong_to_the_copy_wherever_they_stand(copied):
    inside = []
    with tr.Graph() as graph:
        x = tr.placeholder("int32", [], name="x")
        (y,) = tr.while_loop(lambda n: n < 5, lambda n: inside.append(n) or [n + 2], [x])
    y, param, graph, node = copied((y, inside[0], graph, x.node))
    assert y is graph.tensor(y.name) and node is graph.tensor("x").node
    assert param is y.node.blocks[1].params[0] and param.shape == ()
    assert tr.Session(graph, compile=False).run(y, {"x": 0}) == 6


def test_the_deepest_nesting_needs_no_recursion():
    def nested(x, depth):
        return tr.cond(x > 0, lambda: nested(x, depth - 1), lambda: x) if depth else x + 1

    with tr.Graph() as graph:
        y = nested(tr.placeholder("int32", [], name="x"), MAX_NESTING - 1)
    graph, y = again((graph, y))
    assert max(node.block.depth for node in graph.nodes.values()) == MAX_NESTING - 1 and y.dtype == np.int32


def test_a_repeated_value_stays_small(tmp_path):
    huge = node(
        "y", "Const", value="tensor { dtype: DT_FLOAT tensor_shape { dim { size: 9999 } } float_val: 7 }"
    )
    (tmp_path / "m.pb").write_bytes(graph_def([huge]).SerializeToString())
    data = pickle.dumps(tr.load(tmp_path / "m.pb"))
    assert len(data) < 9999 and tr.Session(pickle.loads(data), compile=False).run("y").tolist() == [7] * 9999


def test_a_later_format_is_refused():
    with pytest.raises(tr.FileError, match="later tailrace"):
        tr.Graph().__setstate__({"format": 3})
