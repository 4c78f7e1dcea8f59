"""The model directory: a manifest, safetensors weights and ONNX graphs."""

import hashlib
import json
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import ValidationError

from headcount import storage
from headcount.errors import FormatError, OutputExistsError, StorageError
from headcount.models.version_1 import has_matching_columns, migrate_manifest
from headcount.schemas.manifest import MODEL_FORMAT_VERSION, Interval, Manifest, ModelConfig, Provenance
from headcount.schemas.validation import format_validation_error, validate_format_version

MANIFEST_FILE, WEIGHTS_FILE, GRAPH_FILE, INT8_GRAPH_FILE = (
    "manifest.json",
    "weights.safetensors",
    "model.onnx",
    "int8.onnx",
)
WORKSPACE_DIRECTORY = "_training"  # The subdirectory that a training run uses until it ends.
BUNDLED_MODELS = {
    "accurate": "Unfamiliar cameras; slow",
    "mobilenet": "Crowds and streets",
    "mcnn-a": "Dense crowds",
    "mcnn-b": "Streets",
}  # Name to description.
DEFAULT_MODEL = "mobilenet"
Weights = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Model:
    name: str  # A bundled model's name, or the directory's URI.
    manifest: Manifest
    weights: Weights = field(repr=False)
    graph: bytes = field(repr=False)  # Self-contained, even if model.onnx refers to external data.
    int8_graph: bytes | None = field(repr=False)


def build_model(
    config: ModelConfig, weights: Weights, graph: bytes, provenance: Provenance, interval: Interval | None = None
) -> Model:
    weights_hash, graph_hash = map(_compute_hash, _serialize_model(weights, graph))
    manifest = Manifest(
        network=config, interval=interval, provenance=provenance, weights_hash=weights_hash, graph_hash=graph_hash
    )
    return Model("", manifest, weights, graph, None)


def load_model(location: storage.Location) -> Model:
    """Open a bundled model by name, or a model directory, and verify its hashes. Nothing that it names is imported."""
    if location in ("default", *BUNDLED_MODELS):
        name = DEFAULT_MODEL if location == "default" else str(location)
        directory = str(files("headcount.models") / "bundled" / name)
    else:
        name = directory = storage.resolve_uri(location)
    manifest = _read_manifest(directory)
    weights_file = _read_verified_file(directory, WEIGHTS_FILE, manifest.weights_hash)
    weights, graph = (
        safetensors.numpy.load(weights_file),
        _read_verified_file(directory, GRAPH_FILE, manifest.graph_hash),
    )
    if manifest.version_1_network and not has_matching_columns(manifest.version_1_network, weights):
        raise FormatError(
            f"the model in {directory} is corrupt: its weights do not match the network in {MANIFEST_FILE}"
        )
    if _has_float16(weights):
        from headcount.models.external_weights import embed_weights  # onnx is slow to import.

        graph = embed_weights(graph, weights_file)
    int8_graph = _read_verified_file(directory, INT8_GRAPH_FILE, manifest.int8_hash) if manifest.int8_hash else None
    return Model(name, manifest, weights, graph, int8_graph)


def save_model(directory: str, model: Model) -> Manifest:
    """Write the manifest last, so that an interrupted write leaves no loadable model."""
    weights_file, graph_file = _serialize_model(model.weights, model.graph)
    int8_hash = _compute_hash(model.int8_graph) if model.int8_graph else None
    hashes = {"weights_hash": _compute_hash(weights_file), "graph_hash": _compute_hash(graph_file)}
    manifest = model.manifest.model_copy(update=hashes | {"int8_hash": int8_hash})
    storage.write_bytes(f"{directory}/{WEIGHTS_FILE}", weights_file)
    storage.write_bytes(f"{directory}/{GRAPH_FILE}", graph_file)
    if model.int8_graph:
        storage.write_bytes(f"{directory}/{INT8_GRAPH_FILE}", model.int8_graph)
    else:
        storage.remove(f"{directory}/{INT8_GRAPH_FILE}")
    storage.write_bytes(f"{directory}/{MANIFEST_FILE}", f"{manifest.model_dump_json(indent=2)}\n".encode())
    return manifest


def validate_model_directory(directory: str, *, overwrite: bool) -> None:
    """Accept a new directory or an unfinished run's. Accept one with a model's files only if `overwrite` is set."""
    allowed_names = rf"{MANIFEST_FILE}|{WEIGHTS_FILE}|{GRAPH_FILE}|{INT8_GRAPH_FILE}|curves/events\.out\.tfevents\.\d+"
    allowed_names += rf"|{WORKSPACE_DIRECTORY}/(run|checkpoint\.pt|table/.*)"
    existing_files = storage.validate_output_directory(directory, allowed_names, "model directory")
    names = {file.uri[len(directory) + 1 :] for file in existing_files}
    is_unfinished = f"{WORKSPACE_DIRECTORY}/run" in names and MANIFEST_FILE not in names
    if not overwrite and not is_unfinished and any(not name.startswith(WORKSPACE_DIRECTORY) for name in names):
        raise OutputExistsError(f"{directory} already contains a model's files; pass --overwrite to replace them")


def _serialize_model(weights: Weights, graph: bytes) -> tuple[bytes, bytes]:
    """Return the contents of weights.safetensors and model.onnx."""
    weights_file = safetensors.numpy.save(weights)
    if _has_float16(weights):
        from headcount.models.external_weights import externalize_weights

        graph = externalize_weights(graph, weights, weights_file, WEIGHTS_FILE)
    return weights_file, graph


def _has_float16(weights: Weights) -> bool:
    return any(weight.dtype == np.float16 for weight in weights.values())


def _read_manifest(directory: str) -> Manifest:
    uri = f"{directory}/{MANIFEST_FILE}"
    if not storage.stat(uri):
        if storage.stat(directory):
            raise FormatError(
                f"{directory} is a file, not a model directory; `headcount model import` converts .h5 and .onnx files"
            )
        if storage.is_directory(directory):
            raise FormatError(f"{directory} is not a complete model directory: it has no {MANIFEST_FILE}")
        raise StorageError(
            f"no model {directory}: expected a model directory, or one of default, {', '.join(BUNDLED_MODELS)}"
        )
    try:
        document = dict(json.loads(storage.read_bytes(uri)))
        validate_format_version(directory, "model directory", document.get("format_version"), MODEL_FORMAT_VERSION)
        return Manifest.model_validate(migrate_manifest(document) if document["format_version"] == 1 else document)
    except ValidationError as error:
        raise FormatError(f"{uri} is corrupt: {format_validation_error(error)}") from None
    except (ValueError, TypeError) as error:
        raise FormatError(f"{uri} is corrupt: it is not a JSON object ({error})") from None


def _read_verified_file(directory: str, name: str, expected_hash: str) -> bytes:
    if not storage.stat(f"{directory}/{name}"):
        raise FormatError(f"the model in {directory} is corrupt: {name} is missing")
    data = storage.read_bytes(f"{directory}/{name}")
    if _compute_hash(data) != expected_hash:
        raise FormatError(f"the model in {directory} is corrupt: {name} does not match its hash in {MANIFEST_FILE}")
    return data


def _compute_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
