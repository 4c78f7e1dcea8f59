"""Independent readers of a count table, a writer of format version 1, and a simulated SIGKILL."""

import json
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from headcount import Counter, read_counts
from headcount.schemas.tables import COUNT_TABLE
from headcount.storage.local import LocalStore
from headcount.tables.count_table import append_row_groups
from support.factories import write_file

VERSION_1_SCHEMA = pa.schema(list(COUNT_TABLE.schema)[: COUNT_TABLE.schema.get_field_index("error_code")])


_counters = {}


def get_shared_counter(model, *, precision, **_):
    """Replace `Counter` in `counter_pool`, so that the tests compile each model once."""
    key = (model.name, model.manifest.weights_hash, precision)
    if key not in _counters:
        _counters[key] = Counter(model, device="cpu", precision=precision, threads=1)
    return _counters[key]


class SimulatedKill(BaseException):
    pass


def assert_documented_sql_matches(directory):
    query = (Path(__file__).parents[2] / "docs/formats.md").read_text().split("```sql")[1].split("```")[0]
    columns = ["uri", "model", "count", "error", "camera", "content_hash"]
    relation = duckdb.sql(query.replace("counts/", f"{directory}/")).select(", ".join(columns))
    expected = [tuple(row.values()) for row in read_counts(directory, columns).to_pylist()]
    assert sorted(relation.fetchall(), key=str) == sorted(expected, key=str)


def write_version_1_part(path, rows):
    metadata = {"headcount": json.dumps({"format": "count table", "format_version": 1})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows, VERSION_1_SCHEMA).replace_schema_metadata(metadata), path)


@contextmanager
def kill_after_writes(write_count):
    """Allow `write_count` local writes and removals. Every later one raises, so no cleanup reaches the disk.

    Yields a list that is non-empty if the kill occurred.
    """
    lock, kills, existing_threads = threading.RLock(), [], set(threading.enumerate())

    def limit_calls(method):
        def call_method(*arguments, **keywords):
            nonlocal write_count
            with lock:
                if (write_count := write_count - 1) < 0:
                    kills.append(method.__name__)
                    raise SimulatedKill
                return method(*arguments, **keywords)

        return call_method

    names = [name for name in vars(LocalStore) if name.startswith(("write", "remove"))]
    with patch.multiple(LocalStore, **{name: limit_calls(getattr(LocalStore, name)) for name in names}):
        with suppress(SimulatedKill):
            yield kills
        for thread in set(threading.enumerate()) - existing_threads:
            if thread.name.startswith("ThreadPoolExecutor"):
                thread.join(0.2)  # An idle thread of an abandoned prefetch does not end.


def write_zones(directory, **cameras):
    return write_file(directory / "zones.json", json.dumps({"timezone": "UTC", "cameras": cameras}))


def append_rows(directory, rows):
    """Commit `rows`, as one part for each capture day."""
    append_row_groups(directory, ([row] for row in rows))
