"""What `tailrace serve` is measured against.

As a script, it is a server that reads each body and answers with nothing: by our own gRPC loop, or with
--stock by `grpc.server`. As a `--plugin`, it has `tailrace serve` run its models in TensorFlow's session,
which is called as TensorFlow Serving calls it.
"""

import argparse
import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor


def serve_nothing():
    import grpc
    import uvicorn

    from tailrace.serve.grpc_api import PREDICTION
    from tailrace.serve.grpc_server import GrpcServer
    from tailrace.serve.settings import Settings

    async def app(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
        await send({"type": "http.response.body"})

    parser = argparse.ArgumentParser()
    for flag in ("--port", "--rest_api_port"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--stock", action="store_true")
    args = parser.parse_args()
    address = f"127.0.0.1:{args.port}"
    if args.stock:
        methods = {"Predict": grpc.unary_unary_rpc_method_handler(lambda body, context: b"")}
        server = grpc.server(
            ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(PREDICTION, methods)]
        )
        server.add_insecure_port(address)
        server.start()
    else:
        server = GrpcServer(
            Settings(), lambda rpc: rpc.read(lambda _: rpc.finish(b""), rpc.finish), lambda: None
        )
        server.start([address])
    config = uvicorn.Config(
        app, port=args.rest_api_port, lifespan="off", log_level="error", timeout_keep_alive=600
    )
    (listener := config.bind_socket()).listen()
    print("serving gRPC and REST", file=sys.stderr, flush=True)
    uvicorn.Server(config).run([listener])


def run_in_tensorflow():
    import tensorflow.compat.v1 as tf
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    from tailrace.serve import versions

    with contextlib.suppress(ImportError):
        import tensorflow_text  # noqa: F401

    class Servable(versions.Servable):
        def __init__(self, name, version, path, settings, batching):
            super().__init__(name, version, path, settings, batching)
            threads = settings.threads
            config = tf.ConfigProto(
                intra_op_parallelism_threads=threads, inter_op_parallelism_threads=-(threads == 1)
            )
            self.peer, self.callables = tf.Session(graph=tf.Graph(), config=config), {}
            with self.peer.graph.as_default():
                self.declared = tf.saved_model.load(self.peer, ["serve"], path).signature_def

        def run(self, aliases, feeds, timeout):
            if aliases not in self.callables:
                feed = [self.declared[name].inputs[key].name for name, key in aliases.inputs]
                fetch = [self.declared[name].outputs[key].name for name, key in aliases.outputs]
                self.callables[aliases] = self.peer._make_callable_from_options(
                    CallableOptions(feed=feed, fetch=fetch)
                )
            return self.callables[aliases](*feeds)

    versions.Servable = Servable


serve_nothing() if __name__ == "__main__" else run_in_tensorflow()
