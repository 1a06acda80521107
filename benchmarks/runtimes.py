"""The runtimes that cpu.py compares, and the process that times one model in one of them.

This file runs in each peer's own Python, so it needs only NumPy and that peer.
"""

import contextlib
import importlib.util
import pickle
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np

WARM_SECONDS = 1
# A setting is dropped once it has run for this long, and has taken this many times as long as the best.
TRIAL_SECONDS, BEHIND = 2, 1.25
PROTOCOL = 4  # of pickle: the newest in which NumPy 1 reads the arrays of NumPy 2


def tailrace(model, example, **options):
    import tailrace as tr

    graph = tr.load(model["path"], signature=model["signature"])
    session = tr.Session(graph, threads=model["threads"], **options)
    return session.function(model["inputs"], model["outputs"])


def tensorflow(model, example, jit=False):
    """A session's callable, which is how TensorFlow Serving calls a model."""
    import tensorflow.compat.v1 as tf
    from tensorflow.core.protobuf.config_pb2 import CallableOptions
    from tensorflow.python.saved_model.loader_impl import SavedModelLoader

    if importlib.util.find_spec("tensorflow_text"):
        import tensorflow_text  # noqa: F401
    path, feeds, fetches = Path(model["path"]), model["inputs"], model["outputs"]
    pools = {"intra_op_parallelism_threads": 1, "inter_op_parallelism_threads": -1}
    config = tf.ConfigProto(**pools if model["threads"] == 1 else {})
    config.graph_options.rewrite_options.disable_meta_optimizer = jit  # it would take the loops apart
    session = tf.Session(graph=tf.Graph(), config=config)
    with session.graph.as_default() as graph:
        if path.suffix == ".pb":
            tf.import_graph_def(tf.GraphDef.FromString(path.read_bytes()), name="")
        elif path.suffix == ".meta":
            meta = tf.MetaGraphDef.FromString(path.read_bytes())
            for node in meta.graph_def.node:
                node.attr.pop("_output_shapes", None)
            tf.train.import_meta_graph(meta, clear_devices=True).restore(session, str(path.with_suffix("")))
        else:
            loader, tags = SavedModelLoader(str(path)), ["serve"]
            signature = loader.get_meta_graph_def_from_tags(tags).signature_def[model["signature"]]
            feeds = [signature.inputs[key].name for key in feeds]
            fetches = [signature.outputs[key].name for key in fetches]
            saver, _ = loader.load_graph(graph, tags)
            if jit:  # what `jit_compile=True` would have saved
                graph.get_tensor_by_name(fetches[0]).op._set_attr("_XlaMustCompile", tf.AttrValue(b=True))
            loader.restore_variables(session, saver)
            loader.run_init_ops(session, tags)
    return session._make_callable_from_options(CallableOptions(feed=feeds, fetch=fetches))


def keras(model, example, jit=False, eager=False):
    import keras
    import tensorflow as tf

    loaded = keras.models.load_model(model["path"], compile=False)
    call = loaded if eager else tf.function(loaded, jit_compile=jit)
    return lambda *x: [y.numpy() for y in tf.nest.flatten(call(list(x) if x[1:] else x[0], training=False))]


def openvino(model, example):
    import openvino

    core = openvino.Core()
    network = core.read_model(model["path"])
    network.reshape({name: list(x.shape) for name, x in zip(model["inputs"], example)})
    compiled = core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def call(*feeds):
        results = compiled(dict(zip(model["inputs"], feeds)))
        return [results[name] for name in model["outputs"]]

    return call


def unpickled(path):
    """One object at a time, so that requests and answers add nothing to the peak memory."""
    with open(path, "rb") as file, contextlib.suppress(EOFError):
        while True:
            yield pickle.load(file)


def timed(call, request):
    start = time.perf_counter()
    answer = call(*request)
    return time.perf_counter() - start, [np.asarray(x) for x in answer]


def behind(seconds, best):
    return seconds > TRIAL_SECONDS and seconds > BEHIND * best


def measure(runtime, options, model, requests, answers, patience, best_warm, best_traffic):
    """Times the first request from the import, then that one repeated, and then the others once each."""
    requests = unpickled(requests)
    example, start = next(requests), time.perf_counter()
    signal.alarm(patience)  # which ends the process, even inside XLA's compiler
    call = globals()[runtime](model, example, **options)
    _, first_answer = timed(call, example)
    first, warm, traffic = time.perf_counter() - start, [], []
    signal.alarm(0)

    end = time.perf_counter() + WARM_SECONDS
    while len(warm) < 3 or time.perf_counter() < end:
        seconds, answer = timed(call, example)
        warm.append(seconds)
        if behind(min(warm), best_warm):
            break
    with open(answers, "wb") as file:
        for each in first_answer, answer:
            pickle.dump(each, file, PROTOCOL)
        for request in requests:
            seconds, answer = timed(call, request)
            traffic.append(seconds)
            pickle.dump(answer, file, PROTOCOL)
            if best_traffic and behind(sum(traffic), sum(best_traffic[: len(traffic)])):
                traffic = []
                break
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    version = sys.modules[runtime].__version__.split("-")[0]
    return {"first": first, "warm": min(warm), "traffic": traffic, "memory": peak, "version": version}


if __name__ == "__main__":
    order = Path(sys.argv[1])
    order.write_bytes(pickle.dumps(measure(**pickle.loads(order.read_bytes()))))
