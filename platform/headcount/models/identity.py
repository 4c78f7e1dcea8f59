"""The values under which a count table may store a model."""

import re

from headcount import storage
from headcount.models.model_directory import BUNDLED_MODELS, load_model


def identify_model(model: storage.Location) -> frozenset[str]:
    """Return the `model` and `weights_hash` values that select a model's rows.

    `model` is a bundled name, a model directory or a weights hash. A directory that no longer exists matches by URI.
    """
    if re.fullmatch("[0-9a-f]{64}", name := str(model)):
        return frozenset({name})
    uri = storage.resolve_uri(model)
    if name in ("default", *BUNDLED_MODELS) or storage.stat(f"{uri}/manifest.json"):
        loaded_model = load_model(model)
        return frozenset({loaded_model.name, loaded_model.manifest.weights_hash})
    return frozenset({name, uri})
