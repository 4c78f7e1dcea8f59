"""Classifying the errors of S3 requests, and formatting them without credentials."""

import re
from typing import Any

import aiohttp
from botocore import exceptions
from botocore.parsers import ResponseParserError

from headcount.errors import (
    AccessDeniedError,
    ArchivedObjectError,
    CredentialsError,
    NotFoundError,
    StorageError,
    UnavailableError,
)

# s3fs raises an OSError whose cause is botocore's ClientError, and lets the other types propagate.
S3_ERROR_TYPES = (OSError, exceptions.BotoCoreError, exceptions.ClientError, aiohttp.ClientError, ResponseParserError)
_CONNECTION_ERROR_TYPES = (
    aiohttp.ClientError,
    exceptions.ConnectionError,
    exceptions.FlexibleChecksumError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    ResponseParserError,
    TimeoutError,
)
_TRANSIENT_HTTP_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_TRANSIENT_ERROR_CODES = frozenset(
    {
        "ConditionalRequestConflict",
        "ExpiredToken",  # The next attempt is signed with refreshed credentials.
        "IncompleteBody",
        "KMS.ThrottlingException",
        "OperationAborted",
        "RequestLimitExceeded",
        "RequestThrottled",
        "RequestTimeout",
        "Throttling",
        "ThrottlingException",
        "TokenRefreshRequired",
    }
)
_CREDENTIAL_ERROR_REASONS = {
    "AuthorizationHeaderMalformed": "the credentials or the region are malformed",
    "ExpiredToken": "they have expired",
    "InvalidAccessKeyId": "the access key is unknown",
    "InvalidToken": "the session token is not valid",
    "InvalidTokenId": "the session token is not valid",
    "RequestTimeTooSkewed": "the system clock is skewed",
    "SignatureDoesNotMatch": "the secret key is wrong",
    "TokenRefreshRequired": "they have expired",
}


def is_transient(error: BaseException) -> bool:
    """Return True if another attempt may succeed. An error that s3fs has already wrapped is not retried again."""
    if isinstance(error, exceptions.SSLError):
        return "CERTIFICATE_VERIFY_FAILED" not in str(error)
    if isinstance(error, exceptions.ClientError):
        return get_http_status(error) in _TRANSIENT_HTTP_STATUSES or _get_error_code(error) in _TRANSIENT_ERROR_CODES
    return isinstance(error, _CONNECTION_ERROR_TYPES)


def get_http_status(error: BaseException) -> int:
    """Return the status of the response that caused `error`, or 0 if there was no response."""
    return int(_get_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def translate_error(error: BaseException, action: str, uri: str) -> StorageError:
    error, message_prefix = _unwrap_error(error), f"cannot {action} {uri}"
    code, http_status = _get_error_code(error), get_http_status(error)
    if reason := _CREDENTIAL_ERROR_REASONS.get(code):
        return CredentialsError(f"{message_prefix}: the AWS credentials were rejected, because {reason} ({code})")
    if is_transient(error):
        return UnavailableError(f"{message_prefix}: S3 was unavailable after all retries: {format_error(error)}")
    if code == "InvalidObjectState":
        return ArchivedObjectError(f"{message_prefix}: the object is archived, and must be restored first ({code})")
    if http_status == 404:
        reason = "no such bucket" if code == "NoSuchBucket" else "no such file or directory"
        return NotFoundError(f"{message_prefix}: {reason}")
    if http_status == 412:
        return StorageError(f"{message_prefix}: the object was replaced during the read")
    if http_status in (401, 403):
        kms_action = re.search(r"\bkms:[A-Za-z]+\b(?!:)", str(error))
        hint = f", which lack {kms_action[0]} on the object's KMS key" if kms_action else ""
        return AccessDeniedError(f"{message_prefix}: access is denied for these AWS credentials{hint}")
    return StorageError(f"{message_prefix}: {format_error(error)}")


def format_error(error: BaseException) -> str:
    """Format `error` without response bodies or credential helper output, which can contain the credentials."""
    if isinstance(error, exceptions.ClientError):
        code = _get_error_code(error).lstrip("0123456789")  # For HEAD, the code is the HTTP status.
        return f"the server returned HTTP {get_http_status(error)} {code}".rstrip()
    if isinstance(error, ResponseParserError):
        return "the response is truncated or is not an S3 response"
    if isinstance(error, exceptions.CredentialRetrievalError):
        return f"the credential provider ({error.kwargs['provider']}) failed"
    return re.sub(r"//[^/\s]*@", "//", " ".join(str(error).split()))[:300] or type(error).__name__


def _unwrap_error(error: BaseException) -> BaseException:
    return error.__cause__ if isinstance(error, OSError) and error.__cause__ else error


def _get_response(error: BaseException) -> dict[str, Any]:
    cause = _unwrap_error(error)
    return dict(cause.response) if isinstance(cause, exceptions.ClientError) else {}


def _get_error_code(error: BaseException) -> str:
    return str(_get_response(error).get("Error", {}).get("Code", ""))
