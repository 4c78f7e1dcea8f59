"""Writes the repository's schemas/ directory: python -m headcount.cli.export_schemas DIRECTORY."""

import json
import sys
from pathlib import Path
from typing import Any, cast

from headcount.schemas.alerts import AlertEvent
from headcount.schemas.cameras import CamerasFile
from headcount.schemas.crossing_table import CROSSING_TABLE
from headcount.schemas.health import CameraHealth
from headcount.schemas.manifest import Manifest
from headcount.schemas.summary import RunSummary
from headcount.schemas.tables import COUNT_TABLE, DENSITY_TABLE, TableFormat
from headcount.serving.app import Backend, build_app
from headcount.serving.catalog import Catalog


def _describe_table(table: TableFormat) -> dict[str, Any]:
    columns = [
        {
            "name": column.name,
            "type": str(column.type),
            "nullable": column.nullable,
            "meaning": column.metadata[b"description"].decode(),
        }
        for column in table.schema
    ]
    return {"format": table.name, "format_version": table.version, "columns": columns}


def build_schema_exports() -> dict[str, str]:
    """Return the content of each exported file, by file name."""
    documents = {
        "count-table.arrow.json": _describe_table(COUNT_TABLE),
        "crossings-table.arrow.json": _describe_table(CROSSING_TABLE),
        "density-table.arrow.json": _describe_table(DENSITY_TABLE),
        "run-summary.schema.json": RunSummary.model_json_schema(),
        "openapi.json": build_app(cast(Backend, None), Catalog(), None).openapi(),
        "zones.schema.json": CamerasFile.model_json_schema(),
        "alert-event.schema.json": AlertEvent.model_json_schema(),
        "camera-health.schema.json": CameraHealth.model_json_schema(),
        "manifest.schema.json": Manifest.model_json_schema(),
    }
    return {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}


if __name__ == "__main__":
    for name, text in build_schema_exports().items():
        Path(sys.argv[1], name).write_text(text)
