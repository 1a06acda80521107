import os

import grpc
import numpy as np
import pytest

from tailrace.registry.dtypes import as_array, as_dtype
from tailrace.serve.grpc_api import PREDICTION
from tailrace.serve.json_values import to_example
from tailrace.serve.messages import new
from tailrace.serve.signatures import CLASSIFY, REGRESS
from tests.support.serving import ECHOED, message, outputs_of, predict_request

X = np.float32([2, 4])
EXAMPLES = {"example_list": {"examples": [to_example({"x": 2.0}), to_example({"x": 4.0})]}}


@pytest.mark.parametrize(
    ("spec", "version"), [({}, 2), ({"version": {"value": 1}}, 1), ({"version_label": "stable"}, 1)]
)
def test_predict(server, spec, version):
    response = server.call("Predict", predict_request(spec=spec, x=X))
    assert response.outputs["y"].float_val == [1 + version, 2 + version]
    named = {"name": "m", "version": {"value": version}, "signature_name": "serving_default"}
    assert response.model_spec == message("ModelSpec", **named)


@pytest.mark.parametrize("dtype", ECHOED)
@pytest.mark.parametrize("shape", [(), (2, 2), (2, 0)])
def test_every_dtype_comes_back_listed(server, dtype, shape):
    x = np.resize(as_array(["a", "\0"] if dtype == "string" else [1, 0], as_dtype(dtype)), shape)
    response = server.call("Predict", predict_request(signature=dtype, x=x))
    assert outputs_of(response) == {"x": x.tolist()}
    assert not response.outputs["x"].tensor_content


def test_a_last_value_repeats(server):
    request = predict_request(x=np.broadcast_to(np.float32(2), [3]))
    assert request.inputs["x"].float_val == [2]
    assert server.call("Predict", request).outputs["y"].float_val == [3, 3, 3]


def test_output_filter_and_defaults(server):
    request = predict_request(signature="pair", outputs=["tag", "sum"], rows=np.int32([[1, 2]]))
    assert outputs_of(server.call("Predict", request)) == {"sum": [3], "tag": [b"none"]}


def tasks(*pairs, name="m"):
    listed = [{"model_spec": {"name": name, "signature_name": key}, "method_name": x} for key, x in pairs]
    return message("MultiInferenceRequest", tasks=listed, input=EXAMPLES)


def test_classify_regress_and_both(server):
    spec = {"name": "m", "signature_name": "classify"}
    request = message("ExamplesRequest", model_spec=spec, input=EXAMPLES)
    classified = server.call("Classify", request, "ClassificationResponse").result
    pairs = [[(x.label, x.score) for x in row.classes] for row in classified.classifications]
    assert pairs == [[(b"up", 3), (b"down", -3)], [(b"up", 4), (b"down", -4)]]
    request.model_spec.signature_name = REGRESS
    regressed = server.call("Regress", request, "RegressionResponse").result
    assert [x.value for x in regressed.regressions] == [3, 4]
    first, second = server.call("MultiInference", tasks(("classify", CLASSIFY), (REGRESS, REGRESS))).results
    assert (first.classification_result, second.regression_result) == (classified, regressed)
    assert second.model_spec.signature_name == REGRESS


def test_status_metadata_and_health(server):
    status = server.call("GetModelStatus", message("GetModelStatusRequest", model_spec={"name": "m"}))
    assert [(x.version, x.state) for x in status.model_version_status] == [(2, 30), (1, 30)]
    request = message("GetModelMetadataRequest", model_spec={"name": "m"}, metadata_field=["signature_def"])
    packed = server.call("GetModelMetadata", request).metadata["signature_def"]
    definition = new("SignatureDefMap", packed.value).signature_def["classify"]
    assert new("SignatureDef", definition).method_name == CLASSIFY
    assert server.call("Check", b"", "HealthCheckResponse").status == 1
    watch = server.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", 60)
    assert new("HealthCheckResponse", next(watch)).status == 1
    watch.cancel()


def truncated():
    request = predict_request(x=X)
    request.inputs["x"].tensor_content = b"abc"
    return request


INVALID = "INVALID_ARGUMENT"
REFUSALS = {
    "no name": ("Predict", b"", INVALID, "names no model"),
    "not a message": ("Predict", b"\xff", INVALID, "not a message"),
    "no model": ("Predict", predict_request("n", x=X), "NOT_FOUND", "Latest(n)"),
    "a long name": ("Predict", predict_request("é" * 100_000), "NOT_FOUND", "é..."),
    "version 0": ("Predict", predict_request(spec={"version": {}}, x=X), "NOT_FOUND", "Specific(m, 0)"),
    "no signature": ("Predict", predict_request(signature="s", x=X), "FAILED_PRECONDITION", '"s" not found'),
    "another input": ("Predict", predict_request(z=X), INVALID, "Missing: {x}. Unknown: {z}"),
    "another dtype": ("Predict", predict_request(x=[1.0]), INVALID, "float64, but must be float32"),
    "too few bytes": ("Predict", truncated(), INVALID, "3 bytes do not make"),
    "a huge shape": ("Predict", predict_request(x=np.broadcast_to(X[0], [10**9])), INVALID, "past its limit"),
    "a huge message": ("Predict", predict_request(x=np.ones(300_000, "f")), "RESOURCE_EXHAUSTED", "1000000"),
    "no such output": ("Predict", predict_request(outputs=["z"], x=X), INVALID, "output_filter"),
    "an output twice": ("Predict", predict_request(outputs=["y", "y"], x=X), INVALID, "output_filter"),
    "no examples": ("Regress", message("ExamplesRequest", model_spec={"name": "m"}), INVALID, "no examples"),
    "a task twice": ("MultiInference", tasks(*[(REGRESS, REGRESS)] * 2), INVALID, "two tasks"),
    "another method": ("MultiInference", tasks((REGRESS, "rank")), "UNIMPLEMENTED", "rank"),
    "no field": ("GetModelMetadata", b"", INVALID, "metadata_field"),
    "no service": ("Check", message("HealthCheckRequest", service="s"), "NOT_FOUND", "no service"),
    "no method": ("Rank", b"", "UNIMPLEMENTED", "no method /tensorflow.serving.PredictionService/Rank"),
    "reloading is off": ("HandleReloadConfigRequest", b"", "PERMISSION_DENIED", "--allow_config_reload"),
}


@pytest.mark.parametrize(("method", "sent", "code", "text"), REFUSALS.values(), ids=REFUSALS)
def test_refusals(server, method, sent, code, text):
    got, details = server.refusal(method, sent)
    assert got == code
    assert text in details


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_many_large_calls_at_once_on_one_connection(server, compression):
    xs = [np.arange(n, n + 100 * n, dtype=np.float32) for n in range(1, 200, 3)]
    with grpc.insecure_channel(f"127.0.0.1:{server.port}", compression=compression) as channel:
        predict = channel.unary_unary(f"/{PREDICTION}/Predict")
        answers = [predict.future(predict_request(x=x).SerializeToString(), 60) for x in xs]
        for x, answer in zip(xs, answers):
            assert new("PredictResponse", answer.result()).outputs["y"].float_val == (x / 2 + 2).tolist()


def test_a_deadline_stops_its_run(server):
    """There are more of these than threads to run them, and each would take for ever."""
    assert outputs_of(server.call("Predict", predict_request(signature="spin", steps=np.int64(1)))) == {
        "y": 1
    }
    endless = predict_request(signature="spin", steps=np.int64(2**62))
    for _ in range(os.cpu_count() + 4):
        assert server.refusal("Predict", endless, timeout=0.05)[0] == "DEADLINE_EXCEEDED"
    assert outputs_of(server.call("Predict", predict_request(x=X), timeout=15)) == {"y": [3, 4]}


@pytest.mark.tensorflow
def test_tensorflow_servings_own_client(server):
    pytest.importorskip("tensorflow_serving")
    import tensorflow as tf
    from tensorflow_serving.apis import (
        classification_pb2,
        get_model_metadata_pb2,
        get_model_status_pb2,
        inference_pb2,
        model_service_pb2_grpc,
        predict_pb2,
        prediction_service_pb2_grpc,
        regression_pb2,
    )

    channel = grpc.insecure_channel(f"127.0.0.1:{server.port}")
    stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
    for dtype in ECHOED:
        x = tf.constant([["a", "b"]]) if dtype == "string" else tf.cast([[1, 0]], dtype)
        request = predict_pb2.PredictRequest(model_spec={"name": "m", "signature_name": dtype})
        request.inputs["x"].CopyFrom(tf.make_tensor_proto(x.numpy()))
        np.testing.assert_array_equal(
            tf.make_ndarray(stub.Predict(request, 60).outputs["x"]), x.numpy(), strict=True
        )

    example, context = tf.train.Example(), tf.train.Example()
    example.features.feature["x"].float_list.value.append(2)
    context.features.feature["offset"].float_list.value.append(10)
    given = {"example_list_with_context": {"examples": [example], "context": context}}
    regress = {"name": "m", "signature_name": REGRESS, "version_label": "stable"}
    classify = {"name": "m", "signature_name": "classify", "version": {"value": 1}}
    regressed = stub.Regress(regression_pb2.RegressionRequest(model_spec=regress, input=given)).result
    assert [x.value for x in regressed.regressions] == [12]
    classified = stub.Classify(
        classification_pb2.ClassificationRequest(model_spec=classify, input=given)
    ).result
    assert [(x.label, x.score) for x in classified.classifications[0].classes] == [("up", 12), ("down", -12)]
    both = [
        {"model_spec": regress, "method_name": REGRESS},
        {"model_spec": classify, "method_name": CLASSIFY},
    ]
    first, second = stub.MultiInference(inference_pb2.MultiInferenceRequest(tasks=both, input=given)).results
    assert (first.regression_result, second.classification_result) == (regressed, classified)

    request = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec={"name": "m"}, metadata_field=["signature_def"]
    )
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert stub.GetModelMetadata(request).metadata["signature_def"].Unpack(signatures)
    assert signatures.signature_def["pair"].defaults["tag"].string_val == [b"none"]
    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "m", "version": {"value": 2}})
    (status,) = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request).model_version_status
    assert (status.version, status.state, status.status.error_code) == (2, status.AVAILABLE, 0)
