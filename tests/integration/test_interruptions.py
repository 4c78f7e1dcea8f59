"""The headcount command, stopped by signals."""

import io
import os
import re
import signal
import subprocess

import numpy as np
import psutil
import torch

from headcount import read_counts
from headcount.models.model_directory import load_model
from headcount.runtime.ray_session import connect_ray
from headcount.training.recipe import load_recipe
from support.factories import encode_image, write_file
from support.local_training import train_in_process
from support.processes import start_command, wait_until

RECIPE = 'extends = "demo"\npasses = 40\ncolumn_share = 0.5\nquantize = false'


def read_checkpoint_step(model_directory):
    path = model_directory / "_training/checkpoint.pt"
    return torch.load(io.BytesIO(path.read_bytes()))["step"] if path.exists() else 0


def interrupt_command(run):
    """Send SIGINT, assert that no process remains and nothing unexpected is printed, and return stderr."""
    os.killpg(run.pid, signal.SIGINT)
    assert (run.wait(60), run.list_child_processes()) == (130, [])
    stdout, stderr = run.communicate()
    assert stdout == ""
    assert re.fullmatch(r"((Training on|Resuming after|Step|[\d,]+ of) .*\n)*Interrupted.\n", stderr)
    return stderr


def test_run_stopped_in_each_stage_resumes_from_its_checkpoint(table, tmp_path, single_cpu):
    recipe, model_directory = write_file(tmp_path / "r.toml", RECIPE), tmp_path / "m"
    command = ("train", table, model_directory, "--recipe", recipe, "--checkpoint-seconds", 0, "--device", "cpu")
    with start_command(*command) as run:
        wait_until(lambda: read_checkpoint_step(model_directory) >= 10)
        run.kill()
        wait_until(lambda: not run.list_child_processes(), 40)
        steps, logs = [read_checkpoint_step(model_directory)], [run.communicate()[1]]
    with start_command(*command) as run:
        wait_until(lambda: read_checkpoint_step(model_directory) >= 95)
        logs.append(interrupt_command(run))
        steps.append(read_checkpoint_step(model_directory))
    with start_command(*command) as run:
        logs.append(run.communicate()[1])
        assert (run.returncode, run.list_child_processes()) == (0, [])
    assert f"Resuming after step {steps[0]}, in the columns stage" in logs[1]
    assert f"Resuming after step {steps[1]}, in the joint stage" in logs[2]
    uninterrupted = train_in_process(table, tmp_path / "uninterrupted", load_recipe(str(recipe)))
    np.testing.assert_equal(load_model(model_directory).weights, uninterrupted.weights)


def test_sigint_during_ray_startup_leaves_no_process(table, tmp_path):
    with start_command("train", table, tmp_path, "--passes", 1e4) as run:
        wait_until(lambda: len(run.list_child_processes()) > 2)
        interrupt_command(run)


def test_count_keeps_its_rows_after_sigterm(tmp_path, photo, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # The path is too long for Ray's sockets.
    data = encode_image(photo, "JPEG")
    for index in range(3000):
        write_file(tmp_path / f"in/{index}.jpg", data)
    with start_command("count", tmp_path / "in", "--out", tmp_path / "out", "--json", "--model", "mcnn-b") as run:
        run.stdout.readline()
        run.terminate()
        assert run.communicate()[1].splitlines()[-1] == "Interrupted."
        assert run.list_child_processes() == []
    assert 0 < len(read_counts(tmp_path / "out")) < 3000


def test_embedded_ray_kills_only_its_own_processes():
    existing_processes = set(psutil.Process().children(recursive=True))
    with connect_ray("local"):
        ray_processes = set(psutil.Process().children(recursive=True)) - existing_processes
        user_process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert (user_process.communicate(b"alive")[0], user_process.returncode) == (b"alive", 0)
    assert ray_processes
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(ray_processes, 2)[1])
