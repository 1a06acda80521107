"""The model server, which speaks TensorFlow Serving's protocols. Nothing here is imported until it is used.

A request goes one way, by either protocol:

    grpc_server     http_server     reads it from the socket
    grpc_api        rest_api        routes it, and holds it to the limits in `service`
    proto_requests  json_requests   makes it an `inference.Call` of the `servable` that `manager` finds
            scheduler               runs that on a thread, perhaps in a batch, and sends its response

Beside them, `manager` polls for `versions` to load, warm up and retire.
"""
