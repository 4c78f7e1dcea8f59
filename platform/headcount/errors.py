"""Exceptions for expected failures. The CLI prints their messages without a traceback.

Callers branch on the class or on `code`, never on the message.
"""

from enum import StrEnum
from typing import ClassVar


class ErrorCode(StrEnum):
    """Stable error identifiers. Count tables store them, so a value is never changed or reused."""

    UNKNOWN = "unknown"
    INVALID_SETTINGS = "invalid-settings"
    STORAGE_ERROR = "storage-error"
    NOT_FOUND = "not-found"
    ACCESS_DENIED = "access-denied"
    INVALID_CREDENTIALS = "invalid-credentials"
    STORAGE_UNAVAILABLE = "storage-unavailable"
    ARCHIVED = "archived"
    OUTPUT_EXISTS = "output-exists"
    INVALID_IMAGE = "invalid-image"
    IMAGE_TOO_LARGE = "image-too-large"
    CHECKSUM_MISMATCH = "checksum-mismatch"
    FRAME_RATE_TOO_LOW = "frame-rate-too-low"
    INVALID_LABELS = "invalid-labels"
    INVALID_FORMAT = "invalid-format"
    TRAINING_FAILED = "training-failed"
    DEVICE_UNAVAILABLE = "device-unavailable"
    EXCESS_FAILURES = "excess-failures"
    CLUSTER_ERROR = "cluster-error"
    WORKER_CRASHED = "worker-crashed"


# These errors do not depend on a file's content, so the next run retries the file even if it has not changed.
RETRYABLE_ERROR_CODES = frozenset(
    {
        ErrorCode.STORAGE_ERROR,
        ErrorCode.NOT_FOUND,
        ErrorCode.ACCESS_DENIED,
        ErrorCode.INVALID_CREDENTIALS,
        ErrorCode.STORAGE_UNAVAILABLE,
        ErrorCode.ARCHIVED,
        ErrorCode.WORKER_CRASHED,
    }
)


class HeadcountError(Exception):
    """Base class of every exception that headcount raises for an expected failure."""

    code: ClassVar[ErrorCode] = ErrorCode.UNKNOWN

    @property
    def is_retryable(self) -> bool:
        """True if the operation may succeed later with unchanged input."""
        return self.code in RETRYABLE_ERROR_CODES


class SettingsError(HeadcountError, ValueError):
    """An argument or setting is unknown or out of range."""

    code = ErrorCode.INVALID_SETTINGS


class StorageError(HeadcountError):
    """A path or URI cannot be read, listed or written."""

    code = ErrorCode.STORAGE_ERROR


class NotFoundError(StorageError):
    """A file, directory or bucket does not exist."""

    code = ErrorCode.NOT_FOUND


class AccessDeniedError(StorageError):
    """The AWS credentials are valid, but are not authorized for the request."""

    code = ErrorCode.ACCESS_DENIED


class CredentialsError(StorageError):
    """The AWS credentials are missing or invalid, so no request can succeed."""

    code = ErrorCode.INVALID_CREDENTIALS


class UnavailableError(StorageError):
    """Every attempt of an S3 request failed with throttling, a server error or a connection error."""

    code = ErrorCode.STORAGE_UNAVAILABLE


class ArchivedObjectError(StorageError):
    """An S3 object is in an archive storage class or tier, and cannot be read until it is restored."""

    code = ErrorCode.ARCHIVED


class OutputExistsError(HeadcountError):
    """The output location contains data that the operation would overwrite or mix with its own."""

    code = ErrorCode.OUTPUT_EXISTS


class ImageError(HeadcountError):
    """An image, video or archive cannot be decoded completely."""

    code = ErrorCode.INVALID_IMAGE


class ImageTooLargeError(ImageError):
    """An image exceeds the pixel limit or the file size limit."""

    code = ErrorCode.IMAGE_TOO_LARGE


class FrameRateError(ImageError):
    """A video's frames are too far apart to track people, or it has only one."""

    code = ErrorCode.FRAME_RATE_TOO_LOW


class ChecksumError(ImageError):
    """A compressed archive is corrupt, so the members that were already read from it may be corrupt too."""

    code = ErrorCode.CHECKSUM_MISMATCH


class LabelError(HeadcountError):
    """Labels are missing, malformed, or inconsistent with their image."""

    code = ErrorCode.INVALID_LABELS


class FormatError(HeadcountError):
    """A table or model directory is corrupt, or has a newer format version than this release supports."""

    code = ErrorCode.INVALID_FORMAT


class TrainingError(HeadcountError):
    """Training cannot start, has failed, or has produced an unusable model."""

    code = ErrorCode.TRAINING_FAILED


class DeviceError(SettingsError):
    """The requested device is missing or unusable."""

    code = ErrorCode.DEVICE_UNAVAILABLE


class ClusterError(HeadcountError):
    """The Ray cluster is unreachable, or lacks the resources that the job requires."""

    code = ErrorCode.CLUSTER_ERROR


class WorkerCrashError(ClusterError):
    """Worker processes crashed repeatedly on the same image."""

    code = ErrorCode.WORKER_CRASHED
