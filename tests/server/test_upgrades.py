"""A request that offers to change protocol is answered in HTTP/1.1, with its body read."""

import json
import shutil
import subprocess

import pytest

from tests.support.server import PATIENCE, assert_refused

OFFER = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABk"}
HEAD = b"POST /tokenize HTTP/1.1\r\nhost: localhost\r\nupgrade: h2c\r\nconnection: upgrade\r\n"
BODY = b'{"prompt": "Hi"}'
SIZED = HEAD + b"content-length: %d\r\n\r\n%s" % (len(BODY), BODY)
CHUNKED = HEAD + b"transfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)
LAST = b"GET /live HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n"


def tokens_reply(server):
    return json.dumps(server.ok("/tokenize", json.loads(BODY)), separators=(",", ":")).encode()


def test_optional_fields_are_not_replaced_by_their_defaults(tiny):
    try:
        assert_refused(tiny.post("/pause_generation", {"mode": "no-such"}, headers=OFFER), "mode")
    finally:
        tiny.ok("/continue_generation")


def test_a_body_larger_than_the_limit_on_headers_is_read_whole(tiny):
    body = {"prompt": "a b " * 50_000}
    assert tiny.ok("/tokenize", body, headers=OFFER) == tiny.ok("/tokenize", body)


@pytest.mark.parametrize("sent", [SIZED, CHUNKED], ids=["sized", "chunked"])
def test_pipelined_offers_are_all_answered(tiny, sent):
    replies = tiny.raw_reply(sent * 600 + LAST)
    assert replies.count(b"HTTP/1.1 200") == 601 and replies.count(tokens_reply(tiny)) == 600


def test_a_body_may_come_after_its_head(tiny):
    fields = b"connection: close\r\nexpect: 100-continue\r\ncontent-length: %d\r\n\r\n" % len(BODY)
    with tiny.connect() as connection:
        connection.sendall(HEAD + fields)
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(BODY)
        assert connection.makefile("rb").read().endswith(tokens_reply(tiny))


def test_a_body_is_never_taken_for_the_next_request(tiny):
    request_as_body = HEAD + b"content-length: %d\r\n\r\n%s" % (len(LAST), LAST)
    replies = tiny.raw_reply(request_as_body + SIZED + LAST)
    assert replies.startswith(b"HTTP/1.1 400") and replies.count(b"HTTP/1.1 200") == 2


def test_connect_is_refused(tiny):
    with tiny.connect() as connection:
        connection.sendall(HEAD.replace(b"POST", b"CONNECT") + b"\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 405")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_may_ask_for_http2(tiny):
    url = f"http://127.0.0.1:{tiny.port}/tokenize"
    command = ["curl", "--silent", "--noproxy", "*", "--http2", "--data", BODY, url]
    assert subprocess.check_output(command, timeout=PATIENCE) == tokens_reply(tiny)
