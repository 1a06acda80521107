"""The server as a process: its flags, its limits, reloads under load, signals and workers."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue

import grpc
import numpy as np
import pytest

import tailrace as tr
from tailrace import cli
from tailrace.serve import grpc_server, logs, ports
from tailrace.serve import server as server_module
from tailrace.serve.grpc_api import PREDICTION
from tailrace.serve.messages import new
from tailrace.serve.settings import Settings
from tailrace.serve.workers import deal_cores
from tests.support.serving import (
    PATIENCE,
    Server,
    eventually,
    message,
    outputs_of,
    predict_request,
    serving,
    write_version,
)

X = np.float32([0, 2])
ENDLESS = {"signature_name": "spin", "inputs": 2**62}
signals = pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM to send")


def command(*flags):
    with pytest.raises(SystemExit) as ended:
        cli.main(["serve", *flags])
    return ended.value.code


@pytest.fixture
def settings(monkeypatch):
    """What some flags come to."""
    seen = []
    monkeypatch.setattr(server_module, "run_server", lambda settings, _: seen.append(settings))
    monkeypatch.setattr(ports, "check_ports", lambda _: True)
    monkeypatch.setattr(logs, "start_logging", lambda _: None)
    return lambda *flags: command(*flags) or seen.pop()


def test_flags(settings, capsys):
    given = settings("saved_model/", "--enable_batching")
    assert (given.host, given.port, given.rest_api_port, given.enable_batching) == (
        "127.0.0.1",
        8500,
        8501,
        True,
    )
    given = settings(
        "--model_base_path=/m",
        "--enable_batching=false",
        "--enable_model_warmup=0",
        "--grpc_max_threads",
        "8",
        "--rest_api_enable_cors_support=True",
        "--tensorflow_intra_op_parallelism=3",
        "--mixed_precision=",
        "--use_alts_credentials=false",
        "--enable_profiler",
    )
    assert (given.rest_api_port, given.threads, given.model, given.model_name) == (0, 3, "", "default")
    switches = given.enable_batching, given.enable_model_warmup, given.rest_api_enable_cors_support
    assert switches == (False, False, True)
    assert re.findall("warning: (.*) is ignored", capsys.readouterr().err) == [
        "--grpc_max_threads",
        "--enable_profiler",
    ]


WRONG = {
    "": "give either MODEL",
    "m --model_base_path=m": "give either MODEL",
    "m --prefer_tflite_model": "is not supported",
    "m --platform_config_file=a": "is not supported",
    "m --enable_batching=maybe": "takes true or false",
    "m --batching_parameters_file=a": "needs --enable_batching",
    "m --port=8501": "must differ",
    "m --workers=2 --allow_config_reload": "--workers",
    "m --rest_port=1": "No such option",
}


@pytest.mark.parametrize(("flags", "text"), WRONG.items())
def test_wrong_usage(settings, capsys, flags, text):
    assert settings(*flags.split()) == 2
    assert text in capsys.readouterr().err


def test_a_port_that_is_taken(monkeypatch, capsys):
    monkeypatch.setattr(logs, "start_logging", lambda _: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert command("m", f"--port={taken.getsockname()[1]}") == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["gone", "other arguments"])
def test_a_grpcio_that_has_changed(monkeypatch, change):
    if change == "gone":
        monkeypatch.setattr(grpc_server, "cygrpc", None)
    else:
        monkeypatch.setattr(grpc_server.cygrpc, "SendMessageOperation", lambda message: None)
    with pytest.raises(tr.Error, match=f"grpcio {grpc.__version__} is not as the server expects"):
        grpc_server.GrpcServer(Settings(), print, print)


def test_it_does_not_start_without_a_sound_version(tmp_path):
    write_version(tmp_path, 1, content=b"\x08")
    server = Server(tmp_path, tmp_path, "--json")
    try:
        assert server.process.wait(PATIENCE) == 1
    finally:
        server.process.kill()
    assert json.loads(server.log.splitlines()[0])["message"].startswith("failed to load version 1")
    assert 'version 1 of "default" cannot be served' in server.log


@pytest.mark.parametrize("batching", ["true", "false"])
def test_each_of_many_calls_at_once_gets_its_own_answer(tmp_path, batching):
    write_version(tmp_path, 1)
    with (
        serving(tmp_path, "--model_name=m", f"--enable_batching={batching}") as server,
        grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel,
    ):
        predict = channel.unary_unary(f"/{PREDICTION}/Predict")
        bodies = [predict_request(signature="square", ids=np.int32([[i % 11]])) for i in range(200)]
        calls = [predict.future(body.SerializeToString(), PATIENCE) for body in bodies]
        for call in calls[::7]:
            call.cancel()
        for i, call in enumerate(calls):
            if i % 7 and i % 11 == 10:
                assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
            elif i % 7:
                assert outputs_of(new("PredictResponse", call.result())) == {"squares": [[(i % 11) ** 2]]}
        assert server.stop() == 0


def test_reloads_under_load(tmp_path):
    (tmp_path / "batching").write_text("max_batch_size { value: 8 } batch_timeout_micros { value: 1000 }")
    flags = (
        "--enable_batching",
        f"--batching_parameters_file={tmp_path}/batching",
        "--file_system_poll_wait_seconds=0.05",
    )
    with (
        serving("--model_name=m", f"--model_base_path={tmp_path}/m", *flags) as server,
        ThreadPoolExecutor() as pool,
    ):
        assert "loopback only" in server.log
        assert (server.rest("/health/live")[0], server.rest("/health/ready")[0]) == (200, 503)
        assert server.call("Check", b"", "HealthCheckResponse").status == 2
        write_version(tmp_path / "m", 1)
        eventually(lambda: server.rest("/health/ready")[0] == 200)
        done, seen = threading.Event(), set()

        def client():
            while not done.wait(0.002):
                response = server.call("Predict", predict_request(x=X))
                seen.add(version := response.model_spec.version.value)
                assert outputs_of(response) == {"y": [version, version + 1]}

        clients = [pool.submit(client) for _ in range(3)]
        try:
            eventually(lambda: 1 in seen)
            for number in (2, 3, 4):
                write_version(tmp_path / "m", number, content=b"\x08" if number == 3 else None)
                server.logged(
                    "failed to load version 3" if number == 3 else f"unloaded version {number // 2}"
                )
            eventually(lambda: 4 in seen)
        finally:
            done.set()
        assert [client.result() for client in clients] == [None] * 3
        assert seen == {1, 2, 4}
        status = server.rest("m/versions/3")[1]["model_version_status"][0]
        assert (status["state"], status["status"]["error_code"]) == ("END", "DATA_LOSS")


def test_the_config_is_polled(tmp_path):
    write_version(tmp_path, 1)
    config = tmp_path / "config"
    config.write_text("model_config_list {}")
    with serving(f"--model_config_file={config}", "--model_config_file_poll_wait_seconds=0.05") as server:
        config.write_text(
            f"model_config_list {{ config {{ name: 'm' base_path: '{tmp_path.as_posix()}' }} }}"
        )
        eventually(lambda: server.rest("m:predict", {"inputs": [0]}) == (200, {"outputs": [1]}))
        config.write_text("model_config_list { config { nme: ")
        server.logged("the config is left as it was.*nme")
        assert server.rest("m:predict", {"inputs": [0]})[0] == 200


def test_options_of_the_grpc_api(tmp_path):
    write_version(tmp_path, 1)
    flags = (
        "--allow_config_reload",
        "--enable_serialization_as_tensor_content",
        "--enable_signature_method_name_check",
    )
    with serving(tmp_path, *flags, "--grpc_channel_arguments=grpc.max_receive_message_length=1000") as server:

        def reload(path):
            listed = {"config": [{"name": "m", "base_path": str(path)}]}
            return "HandleReloadConfigRequest", message(
                "ReloadConfigRequest", config={"model_config_list": listed}
            )

        assert server.refusal(*reload(tmp_path / "none"))[0] == "FAILED_PRECONDITION"
        server.call(*reload(tmp_path), "ReloadConfigResponse")
        assert (
            server.call("Predict", predict_request(x=X)).outputs["y"].tensor_content == (X / 2 + 1).tobytes()
        )
        assert server.rest("default/metadata")[0] == 404
        assert server.refusal("Predict", predict_request(x=np.ones(1000, "f")))[0] == "RESOURCE_EXHAUSTED"
        assert (
            'is for "tensorflow/serving/predict"' in server.rest("m:regress", {"examples": [{}]})[1]["error"]
        )


def begun(server, body, length=None):
    """A request that the server has admitted: it asks for the body only then."""
    connection = socket.create_connection(("127.0.0.1", server.rest_port), PATIENCE)
    head = b"POST /v1/models/default:predict HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    connection.sendall(head % (length or len(body)))
    assert b" 100 " in connection.recv(1000)
    connection.sendall(body)
    return connection


def status_of(connection):
    with closing(connection):
        return int(connection.recv(1000).split()[1])


def test_limits(tmp_path):
    flags = "--max_queued_requests=6", "--max_request_bytes=1000", "--rest_api_timeout_in_ms=2000"
    with serving(write_version(tmp_path, 1), *flags, "--grpc_timeout_in_ms=100") as server:
        waiting = [begun(server, b"{", 2) for _ in range(5)] + [begun(server, json.dumps(ENDLESS).encode())]
        assert server.rest("default:predict", {"inputs": [0]})[0] == 503
        assert server.refusal("Predict", predict_request("default", x=X))[0] == "UNAVAILABLE"
        assert server.rest("/health/live")[0] == 200
        assert [*map(status_of, waiting)] == [408] * 5 + [503]

        waiting = [begun(server, b" " * 980, 1000) for _ in range(4)]
        assert "too many bytes" in server.rest("default:predict", {"inputs": [0] * 30})[1]["error"]
        for connection in waiting:
            connection.close()
        eventually(lambda: server.rest("default:predict", {"inputs": [0]}) == (200, {"outputs": [1]}))
        endless = predict_request("default", "spin", steps=np.int64(2**62))
        assert server.refusal("Predict", endless)[0] == "DEADLINE_EXCEEDED"
        never = SimpleQueue()
        stalled = server.channel.stream_unary(f"/{PREDICTION}/Predict").future(iter(never.get, None))
        assert stalled.exception(PATIENCE).code().name == "DEADLINE_EXCEEDED"
        never.put(None)


def test_a_call_that_ends_early_gives_up_its_place(tmp_path):
    with serving(write_version(tmp_path, 1), "--max_queued_requests=1", "--max_request_bytes=1000") as server:
        status = lambda: server.rest("default:predict", {"inputs": [0]})[0]
        assert server.refusal("Predict", predict_request(x=np.ones(1000, "f")))[0] == "RESOURCE_EXHAUSTED"
        eventually(lambda: status() == 200)
        predict, never = server.channel.stream_unary(f"/{PREDICTION}/Predict"), SimpleQueue()
        assert predict.future(iter([])).exception(PATIENCE).code().name == "CANCELLED"
        stalled = predict.future(iter(never.get, None))
        server.call("Check", b"", "HealthCheckResponse")  # which comes after it, on the same connection
        assert status() == 503
        stalled.cancel()
        never.put(None)
        eventually(lambda: status() == 200)


@signals
def test_a_drain_answers_what_has_begun(tmp_path):
    with serving(write_version(tmp_path, 1), f"--grpc_socket_path={tmp_path}/s") as server:
        rest, sent = begun(server, b'{"inputs": [0]', 15), threading.Event()

        def late_request():
            sent.wait(PATIENCE)
            yield predict_request("default", x=X).SerializeToString()

        with grpc.insecure_channel(f"unix:{tmp_path}/s") as channel:
            answer = channel.stream_unary(f"/{PREDICTION}/Predict").future(late_request())
            watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
            assert new("HealthCheckResponse", next(watch)).status == 1
            server.process.send_signal(signal.SIGTERM)
            assert [new("HealthCheckResponse", x).status for x in watch] == [2]
            sent.set()
            rest.sendall(b"}")
            assert outputs_of(new("PredictResponse", answer.result())) == {"y": [1, 2]}
        assert status_of(rest) == 200
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.skipif(not shutil.which("openssl"), reason="no openssl")
def test_tls_with_client_certificates(tmp_path):
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -keyout key -out cert"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{make} {names}".split(), cwd=tmp_path, check=True, capture_output=True)
    key, cert = ((tmp_path / name).read_text() for name in ("key", "cert"))
    ssl = message("SSLConfig", server_key=key, server_cert=cert, custom_ca=cert, client_verify=True)
    (tmp_path / "ssl").write_text(str(ssl))
    with serving(write_version(tmp_path, 1), f"--ssl_config_file={tmp_path}/ssl") as server:
        request = predict_request("default", x=X)
        assert server.refusal("Predict", request)[0] == "UNAVAILABLE"
        address = f"127.0.0.1:{server.port}"
        server.channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(cert.encode()))
        assert server.refusal("Predict", request)[0] == "UNAVAILABLE"
        known = grpc.ssl_channel_credentials(cert.encode(), key.encode(), cert.encode())
        server.channel = grpc.secure_channel(address, known)
        assert outputs_of(server.call("Predict", request)) == {"y": [1, 2]}


ALL = [0, 1, 4, 5]
SHARES = {
    "even": ({"workers": 2}, [[0, 1], [4, 5]]),
    "uneven": ({"workers": 3}, [ALL] * 3),
    "more workers than cores": ({"workers": 8}, [ALL] * 8),
    "more threads than a share": ({"workers": 2, "threads": 3}, [ALL] * 2),
    "a quota": ({"workers": 2, "cores": 2}, [ALL] * 2),
}


@pytest.mark.parametrize(("given", "want"), SHARES.values(), ids=SHARES)
def test_the_cores_of_each_worker(given, want):
    assert deal_cores(Settings(**{"cores": 4} | given), ALL) == want


@pytest.mark.skipif(sys.platform != "linux", reason="--workers needs Linux")
def test_workers(tmp_path):
    (tmp_path / "monitoring").write_text("prometheus_config { enable: true path: '/metrics' }")
    with serving(
        write_version(tmp_path, 1), "--workers=2", f"--monitoring_config_file={tmp_path}/monitoring"
    ) as server:
        workers = lambda: [int(pid) for pid in re.findall(r"\[(\d+)\] loaded", server.log)]
        for _ in range(20):
            assert server.rest("default:predict", {"inputs": [0]}) == (200, {"outputs": [1]})
        os.kill(workers()[0], signal.SIGKILL)
        server.logged("ended with status -9")
        assert outputs_of(server.call("Predict", predict_request("default", x=X))) == {"y": [1, 2]}
        assert b'request_count{model_name="default",status="OK"} 21.0' in server.fetch("/metrics")[1]
        eventually(lambda: len(workers()) == 3)
        assert server.stop() == 0
        assert not any(os.path.exists(f"/proc/{pid}") for pid in workers())
