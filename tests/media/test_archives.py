"""Images inside tar and zip files."""

import collections
import gzip
import io
import random
import tarfile
import tracemalloc
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headcount.cameras.config import parse_cameras
from headcount.errors import ChecksumError, HeadcountError, ImageError
from headcount.media.discovery import MAX_FILE_BYTES, find_files
from headcount.media.loader import fetch_files
from support.factories import build_tar, build_zip, encode_image, write_file

MEMBERS = [("a/1.jpg", b"one" * 400), ("b/1.jpg", b"two" * 400), ("é #1 [x].PNG", b"three" * 400)]
IGNORED_MEMBERS = [
    ("notes.txt", b""),
    ("__MACOSX/a/._1.jpg", b""),
    (".trash/2.jpg", b""),
    ("a/1.jpg.heat.jpg", b""),
    ("@eaDir/1.jpg/THUMB.jpg", b""),
]
ARCHIVE_BUILDERS = {
    "zip": build_zip,
    "TAR": build_tar,
    **{f"tar.{codec}": lambda members, codec=codec: build_tar(members, codec) for codec in ("gz", "bz2", "xz")},
}


def read_members(path):
    """Return (name, bytes or error) for each member. An error of the whole archive has an empty name."""
    return [
        (image.uri.removeprefix(str(path)).removeprefix("!/"), image.content)
        for image in fetch_files(find_files([path]), 1)
    ]


@pytest.mark.parametrize("suffix", ARCHIVE_BUILDERS)
def test_all_images_are_read_and_other_members_are_ignored(tmp_path, suffix):
    assert read_members(write_file(tmp_path / f"none.{suffix}", ARCHIVE_BUILDERS[suffix]([]))) == []
    assert (
        read_members(write_file(tmp_path / f"a.{suffix}", ARCHIVE_BUILDERS[suffix](IGNORED_MEMBERS + MEMBERS)))
        == MEMBERS
    )


def test_concatenated_tars_and_duplicate_names_yield_every_member(tmp_path):
    path = write_file(
        tmp_path / "a.tar", build_tar([("./1.jpg", b"old")]) + build_tar([("././/1.jpg", b"new"), ("in.zip", b"PK")])
    )
    *images, (nested_name, error) = read_members(path)
    assert images == [("1.jpg", b"old"), ("1.jpg#2", b"new")]
    assert (nested_name, str(error)) == ("in.zip", "an archive or a video inside an archive is not supported")


@given(suffix=st.sampled_from(list(ARCHIVE_BUILDERS)), fraction=st.floats(0, 1), flip_bit=st.booleans())
def test_corrupt_archive_never_drops_an_image_silently(tmp_path_factory, suffix, fraction, flip_bit):
    data = bytearray(ARCHIVE_BUILDERS[suffix](MEMBERS))
    offset = int(fraction * (len(data.rstrip(b"\0")) - 1))
    data[offset:] = bytes([data[offset] ^ 0x10]) + data[offset + 1 :] if flip_bit else b""
    members = read_members(write_file(tmp_path_factory.mktemp("corrupt") / f"a.{suffix}", bytes(data)))
    errors = [content for _, content in members if isinstance(content, HeadcountError)]
    assert errors or len(members) == len(MEMBERS)
    assert not any(error.is_retryable for error in errors)  # A retryable error would be reread on every run.


@pytest.mark.parametrize("member_count", [1, 2])
def test_tar_truncated_between_members_yields_its_images_and_an_error(tmp_path, member_count):
    members = read_members(
        write_file(tmp_path / "a.tar", build_tar([(f"{n}.jpg", bytes(512)) for n in range(3)])[: 1024 * member_count])
    )
    assert [name for name, _ in members] == [*(f"{n}.jpg" for n in range(member_count)), ""]
    assert "truncated" in str(members[-1][1])


def build_tar_bomb(header_type):
    header = tarfile.TarInfo("bomb.jpg")
    header.type, header.size = header_type, 16 * 2**24
    return gzip.compress(header.tobuf()) + gzip.compress(bytes(2**24)) * 16 + gzip.compress(build_tar(MEMBERS[:1]))


def build_zip_bomb(declared_size):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("bomb.jpg", bytes(2**26))
        archive.writestr(*MEMBERS[0])
        archive.filelist[0].file_size = declared_size
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "build_archive", "message", "remaining_count"),
    [
        ("a.tgz", lambda: build_tar_bomb(tarfile.REGTYPE), "over the limit of 256 MB", 1),
        ("a.tgz", lambda: build_tar_bomb(tarfile.GNUTYPE_LONGNAME), "a header is over 1 MB", 0),
        ("a.zip", lambda: build_zip_bomb(MAX_FILE_BYTES + 1), "over the limit of 256 MB", 1),
        ("a.zip", lambda: build_zip_bomb(1000), "corrupt", 1),
    ],
)
def test_oversized_member_fails_in_bounded_memory(tmp_path, name, build_archive, message, remaining_count):
    path = write_file(tmp_path / name, build_archive())
    tracemalloc.start()
    try:
        (_, error), *remaining_members = read_members(path)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()
    assert message in str(error)
    assert remaining_members == MEMBERS[:remaining_count]


def test_count_prints_the_images_of_an_archive(headcount, tmp_path, photo, counter):
    data = encode_image(photo, "JPEG")
    path = write_file(tmp_path / "day.zip", build_zip([("1.jpg", data), ("2.jpg", b"")]))
    valid, invalid = headcount("count", tmp_path, "--json").lines
    assert (valid["uri"], valid["count"]) == (f"{path}!/1.jpg", pytest.approx(counter.count(data).count))
    assert (invalid["count"], invalid["error"]) == (None, "the file is empty")


def test_negative_member_size_terminates(tmp_path):
    header = tarfile.TarInfo("2.jpg")
    header.size = -512
    path = write_file(
        tmp_path / "a.tar", build_tar([("1.jpg", b"1")])[:1024] + header.tobuf(tarfile.GNU_FORMAT) + bytes(1024)
    )
    assert [name for name, _ in read_members(path)] == ["1.jpg", ""]


def test_empty_or_corrupt_archive_fails_the_command(headcount, tmp_path, photo):
    assert headcount("count", write_file(tmp_path / "none.zip", build_zip([]))).matches_error("no images found")
    write_file(
        tmp_path / "valid.zip",
        build_zip([(f"{n}.jpg", encode_image(photo.resize((16, 16)), "JPEG")) for n in range(30)]),
    )
    write_file(tmp_path / "truncated.zip", build_zip(MEMBERS)[:-30])
    assert headcount("count", tmp_path).matches_error("1 of 3 archive or video files failed")


def build_unflagged_zip(name, encoding):
    encoded_name = name.encode(encoding)
    placeholder = "x" * (len(encoded_name) - len(".jpg")) + ".jpg"
    return build_zip([(placeholder, b"data")]).replace(placeholder.encode(), encoded_name)


@pytest.mark.parametrize(
    ("name", "encoding", "zip_encoding"),
    [
        ("entrée", "utf-8", None),
        ("entrée", "utf-8", "gbk"),
        ("entrée", "cp437", None),
        ("入口", "gbk", "GBK"),
        ("表", "shift_jis", "sjis"),
    ],
)
def test_zip_names_without_the_utf8_flag_match_their_camera(tmp_path, name, encoding, zip_encoding):
    path = write_file(tmp_path / "a.zip", build_unflagged_zip(f"{name}/a.jpg", encoding))
    cameras = parse_cameras({"cameras": {name: {}}, "zip_encoding": zip_encoding}, "the test")
    (member,) = fetch_files(find_files([path]), 1, cameras.get_settings)
    assert (cameras.match_camera(member.uri).name, member.content) == (name, b"data")


def test_skipped_members_are_totaled_by_suffix(tmp_path):
    skipped = collections.Counter()
    list(fetch_files(find_files([write_file(tmp_path / "a.zip", build_zip(IGNORED_MEMBERS))]), 1, None, skipped))
    assert skipped == {".txt": 1}


@pytest.mark.parametrize("codec", ["gz", "bz2", "xz"])
def test_corrupt_compressed_tar_is_distinguished_from_a_truncated_one(tmp_path, codec):
    data = build_tar([(f"{index}.jpg", random.Random(index).randbytes(60_000)) for index in range(20)], codec)
    for offset in (len(data) * 9 // 10, len(data) - 6):
        corrupt_data = data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]
        assert isinstance(read_members(write_file(tmp_path / f"a.tar.{codec}", corrupt_data))[-1][1], ChecksumError)
        assert type(read_members(write_file(tmp_path / f"a.tar.{codec}", data[:offset]))[-1][1]) is ImageError
