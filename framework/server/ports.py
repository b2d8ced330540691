"""Binding the server's ports, before anything slow is started."""

import errno
import ipaddress
import socket

from framework.errors import ConfigError, PartitaError

BACKLOG = 4096


def listen(host: str, port: int, key: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4, if it has both
        both = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        if number == errno.EADDRINUSE:
            raise PartitaError(
                f"port {port} is in use: stop what holds it, or set {key}={port % 65535 + 1}"
            ) from None
        if number == errno.EACCES:
            raise ConfigError(f"{key}={port} needs privileges; use one such as 8000") from None
        raise ConfigError(
            f"server.host={host} is not an address of this machine; use 127.0.0.1 or 0.0.0.0"
        ) from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
