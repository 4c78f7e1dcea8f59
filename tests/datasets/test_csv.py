"""A directory of images with a labels.csv."""

import pytest

from headcount.datasets.discovery import discover_dataset
from headcount.datasets.validation import compute_inputs_hash
from headcount.errors import LabelError
from headcount.schemas.kernel import KernelConfig
from support.factories import read_rows, write_file, write_image

CANONICAL_CSV = "image,x,y\nday/a.jpg,10.5,20\nday/a.jpg,30,40.25\nempty.jpg,,\n"


@pytest.fixture
def directory(tmp_path):
    for name in ("day/a.jpg", "empty.jpg", "unlabelled.jpg"):
        write_image(tmp_path / "gate" / name)
    return tmp_path / "gate"


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV,
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\r"),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace(",", " , "),
        CANONICAL_CSV.upper(),
        "image,x,y,class\nday/a.jpg,10.5,20,t\xeate\nday/\uff41.jpg,30,40.25,Te\u0302te\nempty.jpg",
        "sep=;\nhead;10,5;20;a.jpg;80;60;\nhead;30;40,25;a.jpg;80;60;\n;;;empty.jpg",
        CANONICAL_CSV + "Total,40.5,60.25\n",
        CANONICAL_CSV.replace("empty", "day/a.jpg Total,2\nempty") + "\nGrand total: 2,,,,\n",
        "head,10.5,20,a.jpg,80,60\nhead,30,40.25,a.jpg,80,60\n,,,empty.jpg,,\n",
        "day/a.jpg,8.5,18,12.5,22,head\nday/a.jpg,28,38,32,42.5,head\nempty.jpg,,,,,\n",
        "filename,width,height,xmin,ymin,xmax,ymax\na.jpg,160,120,17,36,25,44\na.jpg,160,120,56,76,64,85\nempty.jpg",
        "filename,width,height,xmin,ymin,xmax,ymax\na.jpg,4,4,8.5,18,12.5,22\na.jpg,4,4,28,38.25,32,42.25\nempty.jpg",
        "sep=;\nImage;X;Y\nday\\a.jpg;10,5;20\nday\\a.jpg;30;40,250\nempty.jpg",
        "North gate, January\n\n" + CANONICAL_CSV.replace("\n", "\n,,\n\n") + "image,x,y\n",
        'id,y,x,image,note\n1,20,"10,5",C:\\frames\\a.jpg,"one, two"\n2,40.25,3e1,a.jpg\n3,,,./empty.jpg',
    ],
)
def test_csv_dialects_yield_the_same_heads(directory, text):
    write_file(directory / "Labels.CSV", text)
    rows = read_rows(directory)
    assert [(row["dataset"], row["points_xy"].tolist()) for row in rows] == [
        ("gate", [10.5, 20, 30, 40.25]),
        ("gate", []),
    ]
    assert [(issue.kind, issue.uri) for issue in discover_dataset(directory)[1]] == [
        ("unlabelled", f"{directory}/unlabelled.jpg")
    ]


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("", "expected a header with the columns image, x, y"),
        ("image,x,y,X\n", "two columns named x"),
        ("image,x,y\nempty.jpg,10,5,20,5", "line 2: expected 3 cells, not 5"),
        ("image,x,y\n\nempty.jpg,10,", "line 3: expected a number for y"),
        ("image,x,y\nempty.jpg,nan,1", "expected a number for x"),
        ('image,x,y\nempty.jpg,"1,234",1', "decimals or thousands"),
        ("image;x;y\nempty.jpg;1.234;10,5", "decimals or thousands"),
        ('image,x,y,note\nempty.jpg,1,2,"tall\nempty.jpg,3,4,\n', "is a quote unclosed"),
        ('image,x,y,note\nempty.jpg,1,2,"tall\nempty.jpg,3,4,6"\n', "is a quote unclosed"),
        ("image,x,y\n/one/empty.jpg,1,1\n/two/empty.jpg,2,2", "could be /two/empty.jpg or /one/empty.jpg"),
        ("image,x,y\nempty.jpg,1,1\n**empty.jpg**,2,2", "has text after its extension"),
        ("image,x,y\n,1,1", "expected an image's name"),
        ("image,x,y\na.jpg,1,1", "could be .*day/a.jpg or .*night/a.jpg"),
        ("image,x,y,split\nempty.jpg,1,1,train\nempty.jpg,2,2,test", "differ in split"),
        ("image,x,y,split\nempty.jpg,1,1,trian", "not 'trian'"),
        ("image,x,y\nelsewhere/empty.jpg,1,1", "elsewhere/empty.jpg, which is missing"),
        ("image,x,y\né.jpg,1,1".encode("utf-16"), "save it as CSV UTF-8"),
    ],
)
def test_ambiguous_or_invalid_csv_raises_with_the_cause(directory, text, message_pattern):
    write_image(directory / "night/a.jpg")
    write_file(directory / "labels.csv", text)
    with pytest.raises(LabelError, match=message_pattern):
        discover_dataset(directory)


def test_editing_a_row_changes_only_the_inputs_hash_of_its_image(directory):
    def compute_hashes(text):
        write_file(directory / "labels.csv", text)
        return [compute_inputs_hash(entry, KernelConfig()) for entry in discover_dataset(directory)[0]]

    before, after = compute_hashes(CANONICAL_CSV), compute_hashes(CANONICAL_CSV + "empty.jpg,1,1\n")
    assert (before[0] == after[0], before[1] == after[1]) == (True, False)


def test_external_paths_resolve_and_duplicate_exports_raise(directory):
    write_image(directory / "night/a.jpg")
    write_image(directory / "cafe\u0301.jpg")
    write_file(directory / "labels.csv", "image,x,y\n/old/day/a.jpg,1,1\n/old/night/a.jpg,2,2\ncaf\xe9.jpg,3,3")
    assert [row["points_xy"][0] for row in read_rows(directory)] == [3, 1, 2]
    write_file(directory / "day/labels.csv", "image,x,y\na.jpg,1,1")
    with pytest.raises(LabelError, match="labelled in both"):
        discover_dataset(directory)
