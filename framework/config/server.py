"""The `server` group: where to listen, who may call, and how much one call may ask for."""

import re
from typing import Literal

from msgspec import structs

from framework.config.values import Section
from framework.errors import ConfigError

# What null means. A default in conf/ would change the identity of every saved trial of a sweep.
MATCH_SECONDS = 0.1
JSON_ITEMS = 2**19
LOGIT_BIAS = 2**18
EXPANDED_BYTES = 2**26
HEADER_BYTES = 2**16
READ_SECONDS = 30.0
IMAGES = 64
IMAGE_BYTES = 20 * 2**20
IMAGE_PIXELS = 2**26
CALL_PIXELS = 2**27
IMAGE_SECONDS = 10.0

_URL = re.compile(r"https?://[^\s/@?#]+(/[^\s?#]*)?")
_HOST = re.compile(r"((\*\.)?[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:\d{1,5})?")


class Limits(Section, frozen=True, kw_only=True):
    """Bounds on one call. The Python API is free of those on a whole call's size."""

    body_bytes: int = 32 * 2**20
    json_depth: int = 64
    prompts: int = 2048
    n: int = 128
    sequences: int = 2048
    logprobs: int = 20
    token_ids_logprob: int = 1024
    stop_strings: int = 32
    stop_chars: int = 256
    schema_bytes: int = 2**17
    grammar_seconds: float = 10.0
    match_seconds: float | None = None
    json_items: int | None = None
    logit_bias: int | None = None
    expanded_bytes: int | None = None
    header_bytes: int | None = None
    read_seconds: float | None = None
    images: int | None = None
    image_bytes: int | None = None
    image_pixels: int | None = None
    call_pixels: int | None = None
    image_seconds: float | None = None

    def __post_init__(self) -> None:
        for key, value in structs.asdict(self).items():
            if value is not None and not value > 0:
                raise ConfigError(f"server.limits.{key}={value}: use a positive number")


class ServerConfig(Section, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 8000
    metrics_port: int | None = None
    api_key: str | None = None
    admin_key: str | None = None
    allowed_origins: tuple[str, ...] = ()
    drain_seconds: float = 30.0
    status_seconds: float = 10.0
    log_level: Literal["debug", "info", "warning", "error"] | None = None
    log_format: Literal["text", "json"] | None = None
    access_log: Literal["all", "errors", "none"] | None = None
    metrics_model_label: bool | None = None
    otlp_endpoint: str | None = None
    response_store_bytes: int | None = None
    response_store_seconds: float | None = None
    image_hosts: tuple[str, ...] | None = None
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        for key, port in (("port", self.port), ("metrics_port", self.metrics_port)):
            if port is not None and not 0 <= port <= 65535:
                raise ConfigError(f"server.{key}={port}: use a port from 0 to 65535")
        if self.port and self.port == self.metrics_port:
            raise ConfigError(f"server.metrics_port={self.port}: use another than server.port")
        store = ("response_store_bytes", "response_store_seconds")
        for key in ("drain_seconds", "status_seconds", *store):
            if (value := getattr(self, key)) is not None and not value >= 0:
                raise ConfigError(f"server.{key}={value}: use 0 or more")
        for key in ("api_key", "admin_key"):
            if (secret := getattr(self, key)) is not None:
                structs.force_setattr(self, key, _sendable(key, secret))
        for host in self.image_hosts or ():
            if not _HOST.fullmatch(host):
                raise ConfigError(
                    f"server.image_hosts has {host!r}: use a host as in example.com, "
                    "example.com:8080 or *.example.com"
                )
        if self.otlp_endpoint is not None and not _URL.fullmatch(self.otlp_endpoint):
            raise ConfigError(  # not shown: it may hold a password
                "server.otlp_endpoint: use the form http://localhost:4318, "
                "and give credentials in OTEL_EXPORTER_OTLP_HEADERS"
            )

    def __repr__(self) -> str:
        return f"ServerConfig(host={self.host!r}, port={self.port})"  # keys stay out of logs


def _sendable(key: str, secret: str) -> str:
    """The key as a header can carry it. One that was read from a file often ends in a newline."""
    secret = secret.strip()
    if not secret:
        raise ConfigError(f"server.{key} is empty: give a key, or leave it unset")
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", secret):
        raise ConfigError(f"server.{key} holds a line break or control character: use one line")
    return secret
