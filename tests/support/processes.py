"""Running the headcount command in a subprocess."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import psutil

COMMAND = [sys.executable, "-m", "headcount"]


def get_user_environment():
    """Return os.environ without the variables that headcount or the test suite may have set."""
    prefixes = ("RAY_", "GLOO_", "NCCL_", "OPENVINO_", "ORT_", "AWS_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    return environment | {"RAY_worker_niceness": "0"}  # As in conftest.py.


class Command(subprocess.Popen):
    def __init__(self, *arguments):
        self.tag = uuid.uuid4().hex
        environment = get_user_environment() | {"COMMAND_TAG": self.tag, "SPT_NOENV": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        super().__init__(
            [*COMMAND, *map(str, arguments)],
            env=environment,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits SIG_IGN.
            **pipes,
        )

    def terminate_through_background_thread(self):
        """Send SIGTERM to the newest thread, because the kernel may deliver a process's signal to any thread."""
        thread_ids = [thread.id for thread in psutil.Process(self.pid).threads()] if psutil.LINUX else [self.pid]
        for thread_id in sorted(thread_ids, reverse=True):
            with suppress(ProcessLookupError):  # The thread has exited.
                os.kill(thread_id, signal.SIGTERM)
                break

    def list_child_processes(self):
        """Return every live descendant of the command, including orphans."""
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != self.pid and process.environ().get("COMMAND_TAG") == self.tag:
                    processes.append(process)
        return processes


@contextmanager
def start_command(*arguments):
    with Command(*arguments) as command:
        try:
            yield command
        finally:
            for process in (command, *command.list_child_processes()):
                with suppress(psutil.Error):
                    process.kill()


def wait_until(condition, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.3)
    return result
