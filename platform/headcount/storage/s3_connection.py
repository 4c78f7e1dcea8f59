"""The s3fs filesystem of this process, configured from the standard AWS variables and files."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cache
from pathlib import Path
from typing import Any

import s3fs
from aiobotocore.session import AioSession
from botocore.utils import parse_timestamp
from fsspec.asyn import sync

from headcount.errors import CredentialsError, HeadcountError, UnavailableError
from headcount.storage.s3_errors import S3_ERROR_TYPES, format_error, is_transient

_DEFAULT_MAX_ATTEMPTS = 10  # About 30 s in total, with s3fs's backoff.
_CLIENT_CONFIG = {
    "retries": {"total_max_attempts": 1},  # s3fs retries instead of botocore, and also covers a truncated body.
    "connect_timeout": 10,
    "read_timeout": 30,
    "max_pool_connections": 64,
}
# Both are keyed by process id. A lock that is held during fork() would never be released in the child, and a child
# that finalized its parent's filesystem would unregister the parent's sockets from their shared selector.
_locks: dict[int, threading.Lock] = {}
_filesystems: dict[int, tuple[object, S3FileSystem]] = {}


class S3FileSystem(s3fs.S3FileSystem):  # type: ignore[misc]
    cachable = False

    def __init__(self) -> None:
        _validate_variables()
        session = AioSession()
        # botocore's default timestamp parser would dominate the CPU time of a listing.
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_timestamp)
        # With a higher max_concurrency, each read would start with a HEAD request for the object's size.
        super().__init__(session=session, config_kwargs=_CLIENT_CONFIG, use_listings_cache=False, max_concurrency=1)
        with _translate_credential_errors():
            self.retries = max(1, session.get_config_variable("max_attempts") or _DEFAULT_MAX_ATTEMPTS)
            sync(self.loop, self._validate_credentials)
            self.connect()

    def split_path(self, path: str) -> tuple[str, str, None]:
        """Take the key literally. s3fs would cut it at "?versionId="."""
        bucket, _, key = path.removeprefix("s3://").partition("/")
        return bucket, key, None

    async def _call_s3(self, method: str, *defaults: Any, **parameters: Any) -> Any:
        with _translate_credential_errors():
            await self._validate_credentials()
        try:
            return await super()._call_s3(method, *defaults, **parameters)
        except S3_ERROR_TYPES as error:
            if is_transient(error):  # Wrapped, or the retry loop around a read would multiply the attempts.
                raise OSError("every attempt failed") from error
            raise

    async def _validate_credentials(self) -> None:
        """Load or refresh the credentials, so that a provider's failure is not mistaken for a response from S3."""
        if (credentials := await self.session.get_credentials()) is None:
            raise CredentialsError(
                "no AWS credentials were found; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        frozen = await credentials.get_frozen_credentials()
        if not f"{frozen.access_key}{frozen.token}".isprintable():
            raise CredentialsError("the AWS credentials contain a line break or another invalid character")


def get_filesystem() -> S3FileSystem:
    """Return this process's filesystem. It is replaced when an AWS_* variable or the credentials file changes."""
    pid, configuration = os.getpid(), _get_configuration_key()
    with _locks.setdefault(pid, threading.Lock()):
        if pid not in _filesystems or _filesystems[pid][0] != configuration:
            _register_transient_errors()
            _filesystems[pid] = configuration, S3FileSystem()
        return _filesystems[pid][1]


def _validate_variables() -> None:
    """Reject the values for which botocore's error would omit the variable's name, or include a password."""
    if not (max_attempts := os.environ.get("AWS_MAX_ATTEMPTS", "1")).strip().isdecimal():
        raise CredentialsError(f"AWS_MAX_ATTEMPTS must be a positive integer, got {max_attempts!r}")
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        if "@" in os.environ.get(name, ""):
            raise CredentialsError(
                f"{name} must not contain credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead"
            )


def _get_configuration_key() -> object:
    variables = {name: os.environ.get(name) for name in os.environ if name.startswith("AWS_")}
    with suppress(OSError, RuntimeError):  # Login tools renew temporary credentials by rewriting this file.
        path = Path(variables.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials").expanduser()
        return variables, path.stat().st_mtime_ns
    return variables


@cache
def _register_transient_errors() -> None:
    """Extend s3fs's retry predicate. It is process-wide, so one that the caller has set stays in effect."""
    previous_handler = s3fs.core.CUSTOM_ERROR_HANDLER
    s3fs.set_custom_error_handler(lambda error: is_transient(error) or previous_handler(error))


@contextmanager
def _translate_credential_errors() -> Iterator[None]:
    try:
        yield
    except HeadcountError:
        raise
    except Exception as error:  # Each credential provider raises its own exception types.
        if is_transient(error):
            raise UnavailableError(f"the AWS credential provider is unavailable: {format_error(error)}") from None
        raise CredentialsError(f"the AWS configuration is invalid: {format_error(error)}") from None


def _parse_timestamp(text: str) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text) if text.endswith("Z") else parsedate_to_datetime(text)
    timestamp: datetime = parse_timestamp(text)
    return timestamp
