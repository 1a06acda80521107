"""Settings: the server's flags, under the names that `tailrace serve --help` explains."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tailrace.system import usable_cores


@dataclass(frozen=True)
class Settings:
    # What is served
    model: str = ""
    model_name: str = "default"
    model_base_path: str = ""
    model_config_file: str = ""
    model_config_file_poll_wait_seconds: float = 0
    file_system_poll_wait_seconds: float = 1
    max_num_load_retries: int = 5
    load_retry_interval_micros: int = 60_000_000
    saved_model_tags: str = ""
    enable_model_warmup: bool = True
    num_request_iterations_for_warmup: int = 1
    allow_config_reload: bool = False
    # Where
    host: str = "127.0.0.1"
    port: int = 8500
    rest_api_port: int = 0
    grpc_socket_path: str = ""
    grpc_channel_arguments: str = ""
    ssl_config_file: str = ""
    monitoring_config_file: str = ""
    rest_api_enable_cors_support: bool = False
    check_input_shapes: bool = True
    enable_signature_method_name_check: bool = False
    enable_serialization_as_tensor_content: bool = False
    json_log: bool = False
    # How it computes
    workers: int = 1
    cores: int = field(default_factory=usable_cores)  # not a flag: each worker is given its share
    threads: int = 0
    device: str = "cpu"
    precision: str = "float32"
    plugins: Sequence[str] = ()
    enable_batching: bool = False
    batching_parameters_file: str = ""
    enable_per_model_batching_parameters: bool = False
    # Limits
    max_request_bytes: int = 64 << 20
    max_queued_requests: int = 256
    max_memory: int = 0
    rest_api_timeout_in_ms: int = 30_000
    grpc_timeout_in_ms: int = 30_000
