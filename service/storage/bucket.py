"""Objects in an S3 bucket, reached with the standard AWS_* variables."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from obstore.exceptions import AlreadyExistsError, BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from service.errors import StoreUnavailable
from service.storage.objects import STAGING, Objects

if TYPE_CHECKING:
    from obstore.store import ClientConfig, S3Config

_LOOKUP_SILENCE = timedelta(seconds=4)
_TRANSFER_SILENCE = timedelta(seconds=60)  # Under contention a create-only write can take many seconds.
_REST_SECONDS = 0.5
_PROBE_KEY = f"{STAGING}/create-only"
_BAD_KEYS = ("AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken")


class BucketMisconfigured(Exception):
    pass


class BucketObjects(Objects):
    """Lookups give up quickly, so that an outage is noticed. Writes and downloads are patient."""

    def __init__(self, url: str) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        prefix = prefix.strip("/")
        super().__init__(
            _client(self._bucket, prefix, _TRANSFER_SILENCE, retries=4),
            lookups=_client(self._bucket, prefix, _LOOKUP_SILENCE, retries=2),
        )
        self._creates_only = False
        self._last_failure = (0.0, "")

    @contextmanager
    def _looking_up(self) -> Iterator[None]:
        # Those who queued behind a lookup that timed out share its failure, instead of each waiting in turn.
        until, why = self._last_failure
        if time.monotonic() < until:
            raise StoreUnavailable(why)
        started = time.monotonic()
        try:
            with self._translated():
                yield
        except StoreUnavailable as error:
            if time.monotonic() - started > _LOOKUP_SILENCE.total_seconds() / 2:
                self._last_failure = (time.monotonic() + _REST_SECONDS, str(error))
            raise

    def _explain(self, error: Exception) -> str:
        text = str(error)
        if "NoSuchBucket" in text:
            return f'the store\'s bucket "{self._bucket}" does not exist. Create it, or mend --store.'
        if isinstance(error, PermissionDeniedError | UnauthenticatedError) or any(
            code in text for code in _BAD_KEYS
        ):
            return "the store refuses this server's credentials. Check its AWS_* variables and the bucket's policy."
        return super()._explain(error)

    def _create(self, key: str, content: bytes) -> None:
        if not self._creates_only:
            self._check_create_only()
        super()._create(key, content)

    def _check_create_only(self) -> None:
        """A server that ignores If-None-Match would let two replicas overwrite each other's versions."""
        try:
            for _ in range(2):
                super()._create(_PROBE_KEY, b"")
        except AlreadyExistsError:
            self._creates_only = True
        else:
            raise StoreUnavailable(
                "the store overwrites an object when asked only to create it. "
                "Use an S3 server that honours If-None-Match."
            )


def _client(bucket: str, prefix: str, silence: timedelta, retries: int) -> S3Store:
    config: S3Config = {}
    # The default bounds a whole transfer to 30 seconds, too little for a large model.
    options: ClientConfig = {
        "timeout": timedelta(days=1),
        "read_timeout": silence,
        "connect_timeout": silence,
    }
    spellings = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    if endpoint := next(filter(None, map(os.environ.get, spellings)), None):
        if not endpoint.startswith(("http://", "https://")):
            raise BucketMisconfigured("AWS_ENDPOINT_URL must begin with https:// or http://.")
        config["endpoint"] = endpoint
        options["allow_http"] = endpoint.startswith("http://")
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        options["root_certificate"] = Path(bundle).read_bytes()
    try:
        return S3Store(
            bucket,
            prefix=prefix or None,
            config=config,
            client_options=options,
            retry_config={"max_retries": retries, "retry_timeout": silence},
        )
    except (BaseError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise BucketMisconfigured(f"cannot use --store and the AWS_* variables: {reason}") from None
