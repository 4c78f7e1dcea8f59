"""The `headcount` command. Each command parses its arguments, calls one function of `headcount.api`, and prints.

`headcount.api` imports its modules on first use, so a command loads only the libraries that it needs.
"""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

from cyclopts import App, CycloptsError, Parameter

from headcount.cli import count, crossings, datasets, evaluate, model, report, serve, status, train, watch
from headcount.cli.config import apply_config_sources
from headcount.cli.console import log_to_stderr, print_message
from headcount.errors import HeadcountError, SettingsError

_HELP = """Count people in images and videos.

Example: `headcount count crowd.jpg`. Each command has its own `--help`.
"""
_HELP_EPILOGUE = """A setting comes from its flag, or else from a variable such as `HEADCOUNT_MODEL`, or else from the
TOML file that `--config FILE` names. A location is a local path or an s3:// URI.
"""
_COMMANDS: dict[str, Callable[..., int | None]] = {
    "demo": train.run_demo,
    "count": count.count_people,
    "watch": watch.watch_cameras,
    "crossings": crossings.count_crossings,
    "status": status.show_status,
    "report": report.write_report,
    "repair": count.repair_table,
    "prelabel": datasets.prelabel_images,
    "preprocess": datasets.preprocess_dataset,
    "train": train.train_model,
    "finetune": train.finetune_model,
    "adapt": train.adapt_model,
    "crossval": train.cross_validate_model,
    "recipes": train.list_recipes,
    "evaluate": evaluate.evaluate_models,
    "baseline": evaluate.evaluate_baseline,
    "serve": serve.serve_models,
}
_MODEL_COMMANDS: dict[str, Callable[..., None]] = {
    "list": model.list_models,
    "import": model.import_model,
    "export": model.export_model,
    "quantize": model.quantize_model,
}


def build_app() -> App:
    app = App(
        "headcount",
        help=_HELP,
        help_epilogue=_HELP_EPILOGUE,
        default_parameter=Parameter(negative_iterable=()),
        result_action="return_value",
    )
    for index, (name, command) in enumerate(_COMMANDS.items()):
        app.command(command, name=name, sort_key=index)
    model_app = app.command(App("model", help="List, import, export and quantize models.", sort_key=len(_COMMANDS)))
    for name, command in _MODEL_COMMANDS.items():
        model_app.command(command, name=name)
    return app


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit status: 1 for a failure, 2 for an invalid setting, 130 if interrupted."""
    app = build_app()
    try:
        tokens = apply_config_sources(app, arguments)
        command, bound, _ = app.parse_args(tokens, exit_on_error=False, print_error=False, verbose=False)
        with log_to_stderr():
            return command(*bound.args, **bound.kwargs) or 0
    except (HeadcountError, CycloptsError) as error:
        print_message(f"error: {error}")
        return 2 if isinstance(error, SettingsError | CycloptsError) else 1
    except KeyboardInterrupt:
        print_message("Interrupted.")
        return 130


def main() -> None:
    gc.set_threshold(50_000)  # At the default threshold, garbage collection takes a fifth of the import time.
    # Pillow warns about corrupt EXIF data and very large images, both of which the decoder handles.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # At the default, a busy core slows in-process training tenfold.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        exit_status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # As in `headcount count photos | head`.
        exit_status = 141
    with suppress(BrokenPipeError):
        sys.stderr.flush()
    if "ray" in sys.modules or exit_status == 141:
        os._exit(exit_status)  # All output is closed. Ray's threads would print tracebacks during interpreter shutdown.
    sys.exit(exit_status)
