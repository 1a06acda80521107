"""The ports: their addresses and sockets, and the line of the log that says where they are."""

from __future__ import annotations

import ipaddress
import socket
from urllib.parse import quote

from tailrace.registry.errors import Error
from tailrace.serve.logs import log
from tailrace.serve.settings import Settings


def address(settings: Settings, port: int) -> str:
    return f"[{settings.host}]:{port}" if ":" in settings.host else f"{settings.host}:{port}"


def listen(settings: Settings, port: int, shared: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    both = settings.host == "::" and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            (settings.host, port), family=family, reuse_port=shared, dualstack_ipv6=both
        )
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise Error(f"cannot listen on {address(settings, port)}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def check_ports(settings: Settings) -> bool:
    """Finds a port that is taken before any model is loaded. Returns whether the host is loopback."""
    local = True
    for port in filter(None, (settings.port, settings.rest_api_port)):
        with listen(settings, port, shared=False) as listener:
            local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    return local


def announce(settings: Settings, local: bool) -> None:
    places = [f"gRPC{' with TLS' * bool(settings.ssl_config_file)} at {x}" for x in grpc_addresses(settings)]
    if settings.rest_api_port:
        name = "NAME" if settings.model_config_file else quote(settings.model_name, safe="")
        places.append(f"REST at http://{address(settings, settings.rest_api_port)}/v1/models/{name}")
    reach = (
        "loopback only: pass --host 0.0.0.0 to let other machines in" if local else "open to other machines"
    )
    log.info("serving %s (%s)", " and ".join(places), reach)


def grpc_addresses(settings: Settings) -> list[str]:
    tcp = [address(settings, settings.port)] if settings.port else []
    return tcp + [f"unix:{settings.grpc_socket_path}"] * bool(settings.grpc_socket_path)
