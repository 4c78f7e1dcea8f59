"""headcount report"""

from typing import Annotated, Literal

from cyclopts import Parameter

from headcount import api
from headcount.cli import options
from headcount.cli.console import print_result
from headcount.progress import format_count


def write_report(
    table_uri: Annotated[str, Parameter(name="--results")],
    output_uri: options.File,
    *,
    thresholds: Annotated[tuple[str, ...], Parameter(name="--threshold", show_default=False)] = (),
    resample: str | None = None,
    periods: bool = False,
    crossings: bool = False,
    level: Literal["camera", "zone", "group"] | None = None,
    timezone: str | None = None,
    start: str | None = None,
    end: str | None = None,
    only_camera: Annotated[list[str] | None, Parameter(negative=(), consume_multiple=False)] = None,
    only_model: str | None = None,
    zones: str | None = None,
    include_flagged: bool = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Show occupancy over time by camera, zone and group, or export it for a spreadsheet.

    Examples: `headcount report counts/ report.html --start 7d --threshold 80`, or
    `headcount report counts/ hourly.csv --resample 1h`.

    Parameters
    ----------
    table_uri
        A count table, or a crossings table.
    output_uri
        The file to write: a self-contained .html file, or a .csv file.
    thresholds
        List the periods above this many people. NAME=N is for one camera, zone or group, and N/m2 is a density.
        Repeatable. By default the thresholds of the cameras file's alerts.
    resample
        The width of a time bucket, such as 15min, 1h, 1d, 1w or 1mo. A CSV file then has a row for each bucket.
    periods
        Write a CSV row for each period above a threshold.
    crossings
        Write a CSV row of entries and exits for each line and time bucket.
    level
        Write only the CSV rows of whole frames (camera), of zones or of groups.
    timezone
        The time zone to show times in. By default the cameras' time zone if they all have the same one, or else UTC.
    start
        Select only frames captured at or after this time, such as 2027-01-31T18:00 in that time zone, or an age
        such as 7d.
    end
        Select only frames captured before this time or age.
    only_camera
        Select only this camera, or this group's cameras. Repeatable.
    only_model
        Select this model's rows, instead of each frame's newest.
    zones
        A cameras file whose groups and alert thresholds replace those stored in the table.
    include_flagged
        Use the counts of dark, blank, corrupt and frozen frames. By default they are missing data.
    """
    result = api.write_report(
        table_uri,
        output_uri,
        thresholds=thresholds,
        resample=resample,
        periods=periods,
        crossings=crossings,
        level=level,
        timezone=timezone,
        start=start,
        end=end,
        camera=only_camera,
        model=only_model,
        zones=zones,
        include_flagged=include_flagged,
        overwrite=overwrite,
    )
    totals = [format_count(result.image_count, "image")] if result.image_count else []
    if result.crossing_count is not None:
        totals.append(format_count(result.crossing_count, "crossing"))
    print_result(f"Wrote {' and '.join(totals)} to {output_uri}")
