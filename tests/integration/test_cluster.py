"""A quick subset of the scenarios on real clusters."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.local_cluster import UNSHARE
from support.processes import get_user_environment

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("script", ["fault_injection --rounds 1 driver", "cluster_scenarios local-head first-job"])
def test_script_passes_on_a_real_cluster(script):
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs unshare, ip and permission to create namespaces")
    environment = get_user_environment() | {"CROWD_DATASETS": ""}
    command = [sys.executable, "-m", *f"integration.{script}".split()]
    result = subprocess.run(command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
