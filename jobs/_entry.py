"""The entry point of the job scripts."""

import os
import sys
from pathlib import Path

JOBS_DIRECTORY = Path(__file__).resolve().parent


def run_command(command: str) -> None:
    # A head that was started as .venv/bin/ray runs jobs with the python3 on its PATH, so switch to .venv.
    venv_directory = JOBS_DIRECTORY.parent / ".venv"
    if sys.prefix == sys.base_prefix and (venv_directory / "pyvenv.cfg").exists():
        os.execv(venv_directory / "bin/python", [venv_directory / "bin/python", *sys.argv])
    sys.path.insert(
        0, str(JOBS_DIRECTORY.parent / "platform")
    )  # This checkout's code, which the command sends to the workers.
    from headcount.cli import main

    os.environ.setdefault("HEADCOUNT_CONFIG", str(JOBS_DIRECTORY / f"{command}.toml"))
    sys.argv.insert(1, command)
    main()
