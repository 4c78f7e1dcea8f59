"""Checking that locations persist after a job, and that every node can access them."""

import socket
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from headcount import storage
from headcount.errors import AccessDeniedError, ClusterError, CredentialsError, SettingsError, StorageError


def resolve_persistent_uri(location: storage.Location) -> str:
    """Return the absolute URI of `location`. Raise SettingsError if it is in a Ray job's uploaded working_dir."""
    uri = storage.resolve_uri(location)
    if "/runtime_resources/working_dir_files/" in uri:
        raise SettingsError(f"{location} is in a directory that Ray deletes after the job; use S3 or a shared disk")
    return uri


def list_required_uris(sources: Sequence[storage.Location]) -> list[str]:
    """Return the nearest existing directory of each local source, for `validate_worker_access`."""
    paths = (Path(uri) for uri in map(storage.resolve_uri, sources) if not uri.startswith("s3://"))
    return sorted({str(next(parent for parent in (path, *path.parents) if parent.is_dir())) for path in paths})


def validate_worker_access(*uris: str) -> None:
    """On a worker, raise ClusterError if this node lacks a path, or its credentials cannot read an S3 object."""
    for uri in uris:
        if uri.startswith("s3://"):
            _validate_s3_access(uri)
        elif not Path(uri).exists():
            raise ClusterError(f"the node {socket.gethostname()} cannot access {uri}; use S3 or a shared disk")


@cache
def _validate_s3_access(uri: str) -> None:
    try:
        storage.validate_read_access(uri)
    except StorageError as error:
        if isinstance(error, AccessDeniedError | CredentialsError):
            raise ClusterError(f"on the node {socket.gethostname()}, {error}") from None
