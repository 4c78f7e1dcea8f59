"""Importing the HDF5 weights of svishwa/crowdcount-mcnn, the widely used MCNN implementation."""

import io

import h5py
import numpy as np
import torch

from headcount import storage
from headcount.errors import FormatError
from headcount.export.onnx_export import export_network
from headcount.models.architectures.mcnn import COLUMNS
from headcount.models.model_directory import save_model, validate_model_directory
from headcount.models.registry import build_network, describe_network
from headcount.schemas.manifest import Manifest, Provenance

_MODEL_KWARGS = {"columns": list(COLUMNS), "output_activation": "relu", "pixel_mean": 0.0, "pixel_std": 1.0}


def import_hdf5_weights(uri: str, directory: str, *, overwrite: bool = False) -> Manifest:
    validate_model_directory(directory, overwrite=overwrite)
    with torch.random.fork_rng([]):
        network = build_network("mcnn", _MODEL_KWARGS)
    network.fold_batch_norm()  # type: ignore[operator]  # Makes each batch norm the identity.
    try:
        with h5py.File(io.BytesIO(storage.read_bytes(uri))) as file, torch.no_grad():
            for name, key in _map_parameter_names().items():
                parameter = network.get_parameter(name)
                expected_shape, shape = tuple(parameter.shape), getattr(file.get(key), "shape", "nothing")
                if shape != expected_shape:
                    raise FormatError(
                        f"{uri} is not an MCNN: expected {key} with shape {expected_shape}, but found {shape}"
                    )
                parameter.copy_(torch.from_numpy(np.asarray(file[key], np.float32)))
                if not parameter.isfinite().all():
                    raise FormatError(f"{uri} is corrupt: {key} contains NaN or infinity")
    except OSError as error:
        raise FormatError(f"{uri} is not a readable HDF5 file ({error})") from None
    config = describe_network(network, "mcnn", _MODEL_KWARGS, "none")
    provenance = Provenance(training_data=f"imported from {uri.rpartition('/')[2]}")
    return save_model(directory, export_network(network, config, provenance))


def _map_parameter_names() -> dict[str, str]:
    names = {}
    for branch, column in enumerate(COLUMNS, 1):
        for index, source_index in enumerate((0, 2, 4, 5)):
            names[f"columns.{column}.{index}.conv.weight"] = f"DME.branch{branch}.{source_index}.conv.weight"
            names[f"columns.{column}.{index}.norm.bias"] = f"DME.branch{branch}.{source_index}.conv.bias"
    return names | {"head.weight": "DME.fuse.0.conv.weight", "head.bias": "DME.fuse.0.conv.bias"}
