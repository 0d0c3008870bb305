"""Who may do what. Nothing here reads a body, and no key reaches a log or an error."""

import hashlib
import hmac
from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache

from service.dashboard import STATIC_PREFIX
from service.errors import Forbidden, Unauthorized, quoted
from service.http.dialects import DIALECTS
from service.settings import Settings, is_loopback

PROBES = frozenset({"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"})
_PAGES = frozenset({"/", "/docs", "/openapi.json", "/favicon.ico"})


class Role(IntEnum):
    ANYONE = 0
    INFER = 1
    FULL = 2


def role_needed(method: str, path: str) -> Role:
    below_network = path.split("/")[3:] if path.startswith("/networks/") else None
    if method == "GET":
        if path in PROBES or path in _PAGES or path.startswith(STATIC_PREFIX):
            return Role.ANYONE
        # Below a network, all but these is a user's own file: weights or samples.
        return Role.INFER if below_network in (None, [], ["graph.dot"], ["request.json"]) else Role.FULL
    is_inference = (
        path in DIALECTS or path == "/infer" or (path.startswith("/v2/models/") and path.endswith("/infer"))
    )
    only_reads = is_inference or path == "/v2/repository/index" or below_network == ["request.json"]
    return Role.INFER if method == "POST" and only_reads else Role.FULL


class Access:
    def __init__(self, settings: Settings) -> None:
        self._keys = [
            (_digest(key.get_secret_value().encode()), role)
            for keys, role in ((settings.api_keys, Role.FULL), (settings.infer_keys, Role.INFER))
            for key in keys
        ]
        self._checks_host = not self._keys and (is_loopback(settings.host) or bool(settings.allowed_hosts))
        self._allowed_hosts = {_host_name(host) for host in settings.allowed_hosts} | {
            "localhost",
            "127.0.0.1",
        }

    def check(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        # Kubernetes sends the pod's address as the Host of a probe, whose reply holds nothing private.
        if self._checks_host and path not in PROBES:
            self._check_host(headers.get(b"host", b"localhost").decode("latin-1"))
        if method != "GET" and b"origin" in headers:
            _check_origin(headers)
        if self._keys and (needed := role_needed(method, path)) > Role.ANYONE:
            authorization = headers.get(b"authorization", b"")
            # LlamaIndex's client for those routes sends its token alone.
            is_bare = DIALECTS.get(path) == "tei" and authorization and b" " not in authorization
            self._check_key(b"Bearer " + authorization if is_bare else authorization, needed)

    def role_of(self, authorization: bytes) -> Role:
        if not self._keys:
            return Role.FULL
        # Digests have one length, and every key is compared, so the time taken tells nothing.
        given = _digest(authorization.partition(b" ")[2].strip())
        return Role(max(role * hmac.compare_digest(given, known) for known, role in self._keys))

    def _check_host(self, host: str) -> None:
        # A web page can point its own name at 127.0.0.1, but its requests still carry that name.
        name = _host_name(host)
        if name not in self._allowed_hosts and not is_loopback(name):
            raise Forbidden(
                f"this server has no keys, so it answers only as localhost, not as {quoted(host)}. "
                "Set keys, or add the name to --allowed-hosts."
            )

    def _check_key(self, authorization: bytes, needed: Role) -> None:
        if authorization.partition(b" ")[0].lower() != b"bearer":
            raise Unauthorized('this server needs a key. Send the header "Authorization: Bearer <key>".')
        role = self.role_of(authorization)
        if role == Role.ANYONE:
            raise Unauthorized("the key is not one of this server's.")
        if role < needed:
            raise Forbidden("this key is for inference and metadata. Use one of NARROWCAST_API_KEYS.")


def _check_origin(headers: Mapping[bytes, bytes]) -> None:
    # Sec-Fetch-Site is the browser's own verdict, which holds behind a proxy that rewrites Host.
    origin = headers[b"origin"]
    same_host = origin.partition(b"://")[2].lower() == headers.get(b"host", b"?").lower()
    if not same_host and headers.get(b"sec-fetch-site") != b"same-origin":
        raise Forbidden(f"a page of {quoted(origin.decode('latin-1'))} may not send requests to this server.")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


@lru_cache(maxsize=16)
def _host_name(host: str) -> str:
    host = host.lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
