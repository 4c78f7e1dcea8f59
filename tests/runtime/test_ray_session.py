import subprocess
import sys

from headcount.runtime.ray_session import _build_runtime_env
from support.processes import get_user_environment


def test_embedded_ray_leaks_no_exporter_thread():
    """Ray's OpenTelemetry exporter would outlive its session, and could segfault in getenv."""
    script = """
import time, psutil
from headcount.runtime.ray_session import connect_ray

for _ in range(2):
    with connect_ray():
        time.sleep(2)  # The exporter starts when the metrics agent is ready.
    names = [psutil.Process(thread.id).name() for thread in psutil.Process().threads()]
    print(names.count(psutil.Process().name()))  # gRPC's thread pools have their own names, and vary in size.
"""
    result = subprocess.run([sys.executable, "-c", script], env=get_user_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    first_count, second_count = result.stdout.split()
    assert second_count == first_count


def test_workers_receive_s3_settings_and_no_credentials(monkeypatch):
    settings = {
        "AWS_MAX_ATTEMPTS": "3",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9000",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    credentials = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"), "secret")
    for name, value in (settings | credentials).items():
        monkeypatch.setenv(name, value)
    assert _build_runtime_env([])["env_vars"] == settings
