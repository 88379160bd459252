"""The upstream API, called with one client's credentials."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import httpx2
import msgspec

from misclick.errors import InputError
from misclick.records.schema import Json
from misclick.server.proxy.protocols.base import ApiProtocol

Headers = list[tuple[bytes, bytes]]

_CONNECTION_HEADERS = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization te trailer transfer-encoding upgrade "
    b"host content-length expect x-misclick-token".split()
)


class Upstream:
    """A connection pool for one base URL. It follows no redirect, and sends no header but the client's."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        try:
            self.url = httpx2.URL(url)
        except httpx2.InvalidURL as error:
            raise InputError(f"`upstream` is not a valid URL: {error}") from None
        if (
            self.url.scheme not in ("http", "https")
            or not self.url.host
            or self.url.query
            or self.url.userinfo
        ):
            raise InputError(
                "`upstream` must be an http or https URL without a query or password",
                "Give the API's base URL, such as https://api.anthropic.com.",
            )
        if not timeout_seconds > 0:
            raise InputError(f"`timeout` must be above 0 seconds, got {timeout_seconds}")
        logging.getLogger("httpx2").addFilter(_remove_url_key)
        self._timeouts = httpx2.Timeout(timeout_seconds).as_dict()
        self._client = httpx2.AsyncClient(
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64)
        )

    async def send_request(self, method: str, target: str, headers: Headers, body: bytes) -> httpx2.Response:
        """Return the response, whose body is not read yet. `target` is the client's path and query."""
        base_path = self.url.raw_path.decode().rstrip("/")
        # Both the upstream URL and the client's base_url may end in /v1.
        overlap = "/" + base_path.rpartition("/")[2]
        path = base_path.removesuffix(overlap) if target.startswith(overlap + "/") else base_path
        url = self.url.copy_with(raw_path=(path + target).encode("latin-1"))
        request = httpx2.Request(
            method, url, headers=headers, content=body, extensions={"timeout": self._timeouts}
        )
        return await self._client.send(request, stream=True)

    async def close(self) -> None:
        await self._client.aclose()


@dataclass
class ModelClient:
    """Makes the proxy's own calls for one client request. The headers live only as long as that request."""

    upstream: Upstream
    protocol: ApiProtocol
    target: str = field(repr=False)
    headers: Headers = field(repr=False)
    usages: list[Json] = field(default_factory=list)

    async def request_completion(self, request: Json) -> Json:
        """Return the model's whole response to `request`.

        Raises:
            httpx2.HTTPError: The call failed, or its response is not valid.
        """
        target, request = self.protocol.disable_streaming(self.target, request)
        headers = filter_headers(self.headers, b"idempotency-key")
        reply = await self.upstream.send_request("POST", target, headers, msgspec.json.encode(request))
        try:
            body = await reply.aread()
        finally:
            await reply.aclose()
        if not reply.is_success:
            # The message of raise_for_status contains the URL, whose query may hold a key.
            raise httpx2.HTTPError(f"the upstream answered with status {reply.status_code}")
        try:
            response = msgspec.json.decode(body, type=dict[str, Any])
            self.protocol.get_parts(response)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise httpx2.HTTPError(f"the upstream's response is malformed ({type(error).__name__})") from None
        self.usages.append(response.get(self.protocol.usage_key) or {})
        return response


def _remove_url_key(record: logging.LogRecord) -> bool:
    """httpx2 logs each URL at level INFO, and a Gemini client may send its key in the query."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            value.copy_remove_param("key") if isinstance(value, httpx2.URL) else value
            for value in record.args
        )
    return True


def filter_headers(headers: Iterable[tuple[bytes, bytes]], *excluded: bytes) -> Headers:
    """Return `headers` without the `excluded` names and those that apply to one connection only."""
    names = _CONNECTION_HEADERS.union(excluded)
    return [(name.lower(), value) for name, value in headers if name.lower() not in names]


def add_usage(total: Json, usage: Json) -> Json:
    """Return `total` with the token counts of `usage` added, at every depth."""
    result = dict(total)
    for key, value in usage.items():
        if isinstance(value, dict):
            result[key] = add_usage(total.get(key) or {}, value)
        elif type(value) in (int, float):
            result[key] = (total.get(key) or 0) + value
    return result
