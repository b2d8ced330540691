"""Images at http(s) URLs, from the hosts that the operator lists and from no others."""

import asyncio
from collections.abc import Sequence

import aiohttp
from yarl import URL

from framework.frontend.errors import shown
from framework.frontend.images.sources import ImageSource

MOST_REDIRECTS = 5
REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "partita"}


def is_listed(url: URL, hosts: Sequence[str]) -> bool:
    """An entry without a port stands for the scheme's usual one."""
    if url.scheme not in ("http", "https") or not url.raw_host:
        return False
    host = f"[{url.raw_host}]" if ":" in url.raw_host else url.raw_host.lower()
    names = [f"{host}:{url.port}", *([host] if url.is_default_port() else [])]
    return any(
        name.endswith(entry[1:]) if entry.startswith("*.") else name == entry
        for entry in map(str.lower, hosts)
        for name in names
    )


async def fetch(source: ImageSource, hosts: Sequence[str], most: int, seconds: float) -> bytes:
    try:
        async with asyncio.timeout(seconds):
            return await _follow(source, hosts, most)
    except TimeoutError:
        problem = f"was not fetched within {seconds:g} s (server.limits.image_seconds)"
    except (aiohttp.ClientError, OSError) as error:
        problem = f"could not be fetched ({type(error).__name__})"
    raise source.refusal(problem)


async def _follow(source: ImageSource, hosts: Sequence[str], most: int) -> bytes:
    url = _checked(source, URL(), source.value, hosts, "is at")
    jar = aiohttp.DummyCookieJar()
    async with aiohttp.ClientSession(headers=HEADERS, cookie_jar=jar, auto_decompress=False) as web:
        for _ in range(MOST_REDIRECTS + 1):
            async with web.get(url, allow_redirects=False) as response:
                if response.status in REDIRECTS and "Location" in response.headers:
                    url = _checked(source, url, response.headers["Location"], hosts, "redirects to")
                elif response.status != 200:
                    raise source.refusal(f"could not be fetched (status {response.status})")
                else:
                    return await _read(source, response, most)
    raise source.refusal(f"redirects more than {MOST_REDIRECTS} times")


def _checked(source: ImageSource, base: URL, given: str, hosts: Sequence[str], verb: str) -> URL:
    try:
        url = base.join(URL(given))
        listed = is_listed(url, hosts)
    except ValueError:
        raise source.refusal(f"{verb} {shown(given)}, which is not a URL") from None
    if not listed:
        place = f"{url.scheme}://{url.host_port_subcomponent or ''}"
        raise source.refusal(
            f"{verb} {shown(place)}, which is not among server.image_hosts; send a data URL"
        )
    return url


async def _read(source: ImageSource, response: aiohttp.ClientResponse, most: int) -> bytes:
    if (response.content_length or 0) > most:
        raise source.too_large(most)
    data = bytearray()
    async for piece in response.content.iter_any():
        data += piece
        if len(data) > most:
            raise source.too_large(most)
    return bytes(data)
