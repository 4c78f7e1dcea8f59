"""Reading arrays from MATLAB files, with errors that name the expected key and shape."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.io import loadmat

from headcount import storage
from headcount.datasets.matlab_structure import validate_structure
from headcount.datasets.types import UnrecognizedFileError
from headcount.density.maps import validate_points
from headcount.errors import LabelError

_POINT_PATHS = (("image_info", "location"), ("annPoints",), ("loc",), ("point_position",), ("points",))
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"  # In version 7.3, it follows a header of 512 bytes.
_MAX_HDF5_ELEMENTS = 2**26  # A compressed dataset may declare far more elements than the file has bytes.


def read_array(uri: str, *path: str | int, ndim: int | None = None, data: bytes | None = None) -> NDArray[np.float64]:
    """Read the numeric array at `path`, a sequence of field names and indices. `data` is the file's content."""
    array = _get_value(uri, _parse_file(uri, storage.read_bytes(uri) if data is None else data), path)
    array = np.asarray(None if isinstance(array, list) and array else array)  # A list is a cell array.
    if array.dtype.kind not in "biuf":
        raise LabelError(f"{uri}: expected numbers in {_format_path(path)}")
    if ndim not in (None, array.ndim):
        raise LabelError(f"{uri}: expected a {ndim}-D array in {_format_path(path)}, but the shape is {array.shape}")
    return array.astype(np.float64)


def read_points(uri: str, *path: str | int, column_count: int = 2, data: bytes | None = None) -> NDArray[np.float64]:
    """Read the (N, `column_count`) array at `path`, and return its first two columns, x and y."""
    array = np.atleast_2d(read_array(uri, *path, data=data))  # A single row loads as a vector.
    if array.size and array.shape[1:] != (column_count,):
        raise LabelError(
            f"{uri}: expected an (N, {column_count}) array in {_format_path(path)}, but the shape is {array.shape}"
        )
    try:
        return validate_points(array[:, :2])
    except LabelError as error:
        raise LabelError(f"{uri}: {error}") from None


def find_points(uri: str, data: bytes) -> NDArray[np.float64]:
    """Return the points under a key that research code commonly uses, or the file's only variable if it is (N, 2)."""
    variables = {name: value for name, value in _parse_file(uri, data).items() if not name.startswith("__")}
    paths = [path for path in _POINT_PATHS if path[0] in variables]
    if not paths and len(variables) == 1:
        paths = [(name,) for name, value in variables.items() if _is_point_array(value)]
    if not paths:
        expected_keys, found_keys = ", ".join(map(_format_path, _POINT_PATHS)), ", ".join(variables) or "no keys"
        raise UnrecognizedFileError(f"{uri}: expected one of the keys {expected_keys}, but found {found_keys:.200}")
    return read_points(uri, *paths[0], data=data)


def _is_point_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (not value.size or value.shape[-1:] == (2,))


def _get_value(uri: str, value: Any, path: tuple[str | int, ...]) -> Any:
    for key in path:
        if isinstance(key, int):
            value = [value] if isinstance(value, dict) else value  # An array of one struct loads as the struct.
            if not isinstance(value, list | np.ndarray) or not 0 <= key < len(value):
                raise LabelError(f"{uri}: expected {_format_path(path)}, but there is no item {key}")
        elif not isinstance(value, dict) or key not in value:
            names = [name for name in value if not name.startswith("__")] if isinstance(value, dict) else []
            raise LabelError(f"{uri}: expected the key {_format_path(path)}, but found {', '.join(names) or 'no keys'}")
        value = value[key]
    return value


@lru_cache(maxsize=4)  # The frames of a video share one label file and one region of interest.
def _parse_file(uri: str, data: bytes) -> dict[str, Any]:
    try:
        if data.startswith(_HDF5_SIGNATURE, 512) or data.startswith(_HDF5_SIGNATURE):
            import h5py  # Slow to import.

            with h5py.File(io.BytesIO(data)) as file:
                return dict(_convert_hdf5_node(file))
        validate_structure(data)
        return dict(loadmat(io.BytesIO(data), simplify_cells=True))
    except Exception as error:  # SciPy and h5py raise many unrelated exception types for corrupt files.
        raise LabelError(f"{uri}: not a readable MATLAB file ({error!s:.100})") from None


def _convert_hdf5_node(node: Any) -> Any:
    """Convert a node of a version 7.3 file to what `loadmat(simplify_cells=True)` returns."""
    if hasattr(node, "keys"):
        return {name: _convert_hdf5_node(node[name]) for name in node if not name.startswith("#")}
    if node.attrs.get("MATLAB_empty"):  # The dataset contains the shape, not values.
        return np.empty(0)
    if node.size > _MAX_HDF5_ELEMENTS:
        raise ValueError(f"{node.name} has {node.size:,} elements")
    if node.dtype.kind == "O":  # A cell array of references.
        cells = [_convert_hdf5_node(node.file[reference]) for reference in node[()].ravel()]
        return cells[0] if len(cells) == 1 else cells
    return np.squeeze(node[()].T)  # MATLAB is column-major.


def _format_path(path: tuple[str | int, ...]) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")
