"""headcount status"""

from typing import Annotated

from cyclopts import Parameter

from headcount import api
from headcount.cli import options
from headcount.cli.console import print_json, print_table


def show_status(
    table: str,
    *,
    cameras: Annotated[tuple[str, ...], Parameter(name="--camera", show_default=False)] = (),
    since: str | None = None,
    max_silence_seconds: Annotated[float | None, Parameter(name="--max-silence")] = None,
    as_json: options.Json = False,
) -> int:
    """Show whether each camera is ok, silent, dark, frozen or moved. Exit with status 1 unless all are ok.

    Example: `headcount status counts/`.

    Parameters
    ----------
    table
        A count table, from `count --out` or `watch`.
    cameras
        Check only this camera or glob. Repeat it for several.
    since
        Ignore frames before this time, such as 2027-01-31T18:00+01:00 or 12h, to accept a camera's new view.
    max_silence_seconds
        A camera is silent if its last frame is more than this many seconds old. By default the limit follows the
        camera's own interval.
    """
    results = api.check_cameras(table, cameras=cameras or None, since=since, max_silence_seconds=max_silence_seconds)
    if as_json:
        for health in results:
            print_json(health.model_dump())
    else:
        rows = [
            [
                health.camera,
                health.state,
                f"{health.last_frame_at.astimezone():%Y-%m-%d %H:%M:%S %Z}" if health.last_frame_at else "",
                health.detail or "",
            ]
            for health in results
        ]
        print_table(["camera", "state", "last frame", "detail"], rows, text_column_count=4)
    return int(any(health.state != "ok" for health in results))
