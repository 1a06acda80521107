"""`tailrace serve`: its flags, and TensorFlow Serving's, read into `Settings`."""

from __future__ import annotations

import importlib.util
import inspect
import platform
import re
from functools import partial
from typing import Annotated, Any, get_type_hints

import typer
from typer.core import TyperCommand

import tailrace
from tailrace.cli import options
from tailrace.cli.output import complain
from tailrace.registry import Error
from tailrace.serve.settings import Settings

REST_PORT = 8501
MODULES = ("fsspec", "grpc", "httptools", "orjson", "prometheus_client", "uvicorn")
# Each is a field of `Settings`, which gives its type and its default.
FLAGS = {
    "model_name": "What clients call the model.",
    "model_base_path": "A folder of numbered versions, or its URL.",
    "model_config_file": "A ModelServerConfig: several models, with version policies and labels.",
    "model_config_file_poll_wait_seconds": "How often to read it again. 0 is never.",
    "file_system_poll_wait_seconds": "How often to look for versions. 0 is only once.",
    "max_num_load_retries": "For a broken version whose files do not change.",
    "load_retry_interval_micros": "Between those retries.",
    "saved_model_tags": "Which of a SavedModel's graphs, with commas between its tags.",
    "enable_model_warmup": "Plan and compile a version before it is served.",
    "num_request_iterations_for_warmup": "How many times to run each of a model's warm-up records.",
    "allow_config_reload": "Let any client replace the config, by HandleReloadConfigRequest.",
    "host": "Where to listen. 0.0.0.0 lets other machines in.",
    "port": "For gRPC. 0 is none.",
    "rest_api_port": f"For REST. 0 is none. With MODEL, the default is {REST_PORT}.",
    "grpc_socket_path": "A Unix socket for gRPC.",
    "grpc_channel_arguments": "KEY=VALUE pairs for gRPC, with commas between them.",
    "ssl_config_file": "An SSLConfig, for gRPC.",
    "monitoring_config_file": "A MonitoringConfig, for Prometheus metrics on the REST port.",
    "rest_api_enable_cors_support": "Let any web page call the REST API.",
    "check_input_shapes": "Refuse an input whose shape is not the declared one.",
    "enable_signature_method_name_check": "Hold each signature to its method_name.",
    "enable_serialization_as_tensor_content": "Answer with tensor_content, and not with lists of values.",
    "enable_batching": "Merge requests into batches.",
    "batching_parameters_file": "A BatchingParameters.",
    "enable_per_model_batching_parameters": "Prefer a version's assets.extra/batching_params.pbtxt.",
    "workers": "Processes that share the ports, each with its own copy of the models.",
    "threads": "For one run. 0 is a worker's share of the cores.",
    "max_request_bytes": "The largest request.",
    "max_queued_requests": "How many may wait or run in one worker. Others are turned away.",
    "max_memory": "The most bytes that one plan or one node may ask for. 0 is the machine's memory.",
    "rest_api_timeout_in_ms": "The longest that a REST request may take.",
    "grpc_timeout_in_ms": "The longest that a gRPC request may take, whatever its deadline.",
}
ALIASES = {"threads": ("--tensorflow_intra_op_parallelism", "--tensorflow_session_parallelism")}
BOUNDS = {
    **{name: {"min": 0, "max": 65535} for name in ("port", "rest_api_port")},
    **{name: {"min": 0} for name in ("threads", "max_memory", "file_system_poll_wait_seconds")},
    **{name: {"min": 1} for name in ("workers", "max_request_bytes", "max_queued_requests")},
    **{name: {"min": 1} for name in ("rest_api_timeout_in_ms", "grpc_timeout_in_ms")},
}
# TensorFlow Serving's flags that are not ours, each with the reason.
IGNORED = {
    **dict.fromkeys(("rest_api_num_threads", "grpc_max_threads"), "see --workers and --max_queued_requests"),
    **dict.fromkeys(("tensorflow_inter_op_parallelism", "thread_pool_factory_config_file"), "see --threads"),
    **dict.fromkeys(("num_load_threads", "num_unload_threads"), "one thread loads, beside those that serve"),
    **dict.fromkeys(("xla_cpu_compilation_enabled", "xla_gpu_compilation_enabled"), "all is compiled"),
    **dict.fromkeys(("num_tflite_pools", "num_tflite_interpreters_per_pool"), "there is no TensorFlow Lite"),
    "allow_version_labels_for_unavailable_models": "a label waits for its version",
    "enable_grpc_healthcheck_service": "the health service is always on",
    "enable_profiler": "there is no profiler service",
    "flush_filesystem_caches": "no files are cached",
    "per_process_gpu_memory_fraction": "memory is taken as it is needed; see --max_memory",
    "remove_unused_fields_from_bundle_metagraph": "only what the signatures need is kept",
    "skip_initialize_tpu": "there is no TPU",
}
REFUSED = {
    "mixed_precision": "see --precision",
    "platform_config_file": "TensorFlow is the only platform",
    "prefer_tflite_model": "TensorFlow Lite models cannot be served",
    "tensorflow_session_config_file": "see --threads, --device and --precision",
    "use_alts_credentials": "see --ssl_config_file",
}
TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class ServeCommand(TyperCommand):
    """Also reads TensorFlow Serving's way with flags: `--flag=false`, and those that mean nothing here."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        switches = {name: x for x in self.params if getattr(x, "is_flag", False) for name in x.opts}
        kept, rest = [], list(args)
        while rest:
            flag, equals, value = (argument := rest.pop(0)).partition("=")
            name, truth = flag.removeprefix("--") if flag.startswith("--") else "", TRUTHS.get(value.lower())
            if name in IGNORED:
                if not equals and rest and re.fullmatch("[0-9.]+", rest[0]):
                    rest.pop(0)
                complain(f"warning: {flag} is ignored: {IGNORED[name]}")
            elif name in REFUSED:
                if not equals or (value and truth is not False):
                    raise typer.BadParameter(f"{flag} is not supported: {REFUSED[name]}")
            elif flag in switches and equals:
                if truth is None:
                    raise typer.BadParameter(f"{flag} takes true or false, not {value!r}")
                kept += [flag] if truth else switches[flag].secondary_opts
            else:
                kept.append(argument)
        return super().parse_args(ctx, kept)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"tailrace {tailrace.__version__}")
        raise typer.Exit


def serve(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A model, or a folder of numbered versions.", show_default=False
        ),
    ] = "",
    device: options.Device = "cpu",
    precision: options.Precision = "float32",
    plugins: options.Plugins = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write each line of the log as JSON.")] = False,
    version: Annotated[bool, typer.Option("--version", callback=_version, hidden=True)] = False,
    **flags: Any,
) -> None:
    """Serve models by gRPC and REST, in place of TensorFlow Serving.

    It takes that server's flags and config files, and drains its requests on SIGTERM.

    Examples:
      tailrace serve saved_model/
      tailrace serve --model_name=m --model_base_path=/models/m --port=8500 --rest_api_port=8501
    """
    if flags["rest_api_port"] is None:
        flags["rest_api_port"] = REST_PORT if model else 0
    flags |= {"device": device, "precision": precision, "plugins": tuple(plugins or ()), "json_log": as_json}
    settings = Settings(model, **flags)
    if mistake := _mistake(settings):
        raise typer.BadParameter(mistake)
    for module in MODULES:
        if importlib.util.find_spec(module) is None:
            raise Error(f'this needs {module}; install tailrace with its "serve" extra')
    from tailrace.serve import logs, ports, server, workers

    logs.start_logging(settings)
    listening = partial(ports.announce, settings, ports.check_ports(settings))
    (workers.supervise if settings.workers > 1 else server.run_server)(settings, listening)


def _mistake(given: Settings) -> str | None:
    if bool(given.model) == bool(given.model_base_path or given.model_config_file):
        return "give either MODEL, or --model_base_path or --model_config_file"
    if not (given.model_name or given.model_config_file):
        return "--model_name is empty"
    if given.port == given.rest_api_port and (given.port or not given.grpc_socket_path):
        return "--port and --rest_api_port must differ"
    if given.batching_parameters_file and not given.enable_batching:
        return "--batching_parameters_file needs --enable_batching"
    if given.workers > 1:
        if platform.system() != "Linux":
            return "--workers needs Linux, which deals a port's connections out to several processes"
        if given.grpc_socket_path:
            return "--workers cannot share a --grpc_socket_path"
        if given.allow_config_reload:
            return "--allow_config_reload would reach only one of the --workers; poll a --model_config_file"
    return None


def _parameter(name: str, kind: Any) -> inspect.Parameter:
    default, names = getattr(Settings, name), [f"--{name}", *ALIASES.get(name, ())]
    if name == "rest_api_port":
        kind, default = int | None, None
    elif default is True:
        names[0] += f"/--no_{name}"
    metavar = None if kind is bool else "TEXT" if kind is str else "N"
    bounds: Any = BOUNDS.get(name, {})
    option = typer.Option(*names, help=FLAGS[name], metavar=metavar, show_default=bool(default), **bounds)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def _with_flags(command: Any) -> None:
    """Shows Typer an option for each of FLAGS, in place of `**flags`."""
    *named, _ = inspect.signature(command, eval_str=True).parameters.values()
    kinds = get_type_hints(Settings)
    command.__signature__ = inspect.Signature([*named, *[_parameter(name, kinds[name]) for name in FLAGS]])


_with_flags(serve)
