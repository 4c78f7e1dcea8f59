import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import settings

from headcount import Counter, cli
from headcount.datasets.synthetic import draw_scene, write_dataset
from headcount.runtime.ray_session import connect_ray
from support.browsers import browser, firefox, open_page  # noqa: F401
from support.factories import write_table

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

for name in [name for name in os.environ if name.startswith(("HEADCOUNT_", "AWS_")) or name == "RAY_ADDRESS"]:
    del os.environ[name]
os.environ.update(ORT_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(RAY_worker_niceness="0")  # At Ray's default of 15, a concurrent test starves the workers.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Tests share the cores, so a waiting thread must not spin.
# The data loader's tests fork, which is safe only before other tests have started threads. The rest are the slowest.
FIRST_MODULES = (
    *("dataloader", "network_isolation", "real_data", "interruptions", "cluster", "ray_train", "docs", "watch"),
    *("trainer", "architectures", "s3", "ray_data", "local_train", "quantization", "v1_compatibility", "serve"),
)


def pytest_collection_modifyitems(items):
    """Run the slowest modules first, so that parallel workers finish at about the same time."""
    rank = {f"test_{name}": index for index, name in enumerate(FIRST_MODULES)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def matches_error(self, *expected_substrings):
        """Assert a failure with a one-line error and no traceback, whose stderr contains `expected_substrings`."""
        last_line = self.err.splitlines()[-1]
        assert self.status in (1, 2)
        assert last_line.startswith("error: ")
        assert len(last_line) < 500
        assert "Traceback" not in self.err
        for substring in expected_substrings:
            assert str(substring) in self.err
        return True


@pytest.fixture
def headcount(capsys):
    """Run a command in this process."""

    def run_command(*arguments):
        capsys.readouterr()
        status = cli.run([str(argument) for argument in arguments])
        return CommandResult(status, *capsys.readouterr())

    return run_command


@pytest.fixture
def single_cpu():
    """Restrict this thread and its subprocesses to one CPU. Training threads stall each other on shared cores."""
    import torch

    cpus, thread_count = sorted(os.sched_getaffinity(0)), torch.get_num_threads()
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    os.sched_setaffinity(0, {cpus[worker_index % len(cpus)]})
    torch.set_num_threads(1)
    yield
    for thread in psutil.Process().threads():  # A thread that the test started has inherited the restriction.
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def embedded_ray():
    """One embedded Ray instance, shared by a module's tests."""
    with connect_ray("local"):
        yield


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """12 train and 4 test scenes in ShanghaiTech's layout. Copy it before changing it."""
    directory = tmp_path_factory.mktemp("data") / "scenes"
    write_dataset(str(directory), train=12, test=4, size_hw=(96, 128))
    return directory


@pytest.fixture(scope="session")
def table(scenes):
    return write_table(scenes, scenes.parent / "table")


@pytest.fixture(scope="session")
def photo():
    return draw_scene(np.random.default_rng(1), 120, (240, 320))[0]


@pytest.fixture(scope="session")
def counter():
    return Counter()


@pytest.fixture(scope="session")
def datasets():
    if not os.environ.get("CROWD_DATASETS"):
        pytest.skip("CROWD_DATASETS is not set")
    return Path(os.environ["CROWD_DATASETS"]).resolve()
