"""The commands of docs/camera.md, as they are written there."""

import csv
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from headcount.datasets.synthetic import draw_scene
from support.factories import encode_image, write_file


def test_the_walkthrough_produces_a_report(headcount, tmp_path, monkeypatch):
    page, rng, heads = (Path(__file__).parents[2] / "docs/camera.md").read_text(), np.random.default_rng(0), {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HEADCOUNT_PASSES", "10")  # The default takes minutes.
    for minute in range(24):
        image, heads[name := f"20270131_18{minute:02}00.jpg"] = draw_scene(rng, 5 + minute, (120, 160))
        write_file(Path("frames/north", name), encode_image(image, "JPEG", quality=92))
    write_file(Path("zones.toml"), re.search(r"(?s)```toml\n(.*?)```", page)[1])

    for command in re.findall(r"(?m)^headcount (.*)", page):
        result = headcount(*shlex.split(command))
        assert result.status == 0, result.err
        if command.startswith("prelabel"):  # Simulate the user's corrections in CVAT.
            export = ElementTree.Element("annotations")
            for image in ElementTree.parse("north.xml").iter("image"):
                points = ";".join(f"{x},{y}" for x, y in heads[image.get("name")])
                image[:] = [ElementTree.Element("points", label="head", points=points)]
                export.append(image)
            write_file(Path("frames/north/annotations.xml"), ElementTree.tostring(export))
        if command.startswith("finetune"):
            assert "before, on 4 images" in result.out

    rows = list(csv.DictReader(Path("evening.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["captured_at"], row["camera"], row["zone"]) for row in rows] == [
        (f"2027-01-31T18:{minute:02}:00+01:00", "north", zone) for minute in range(10) for zone in ("", "gate")
    ]
    assert "north / gate" in Path("report.html").read_text()
    assert Path("heatmaps/north/20270131_180000.jpg.heat.jpg").exists()
