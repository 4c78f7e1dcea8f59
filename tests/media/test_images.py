"""Image discovery and decoding."""

import collections
import io
import os
import struct
import warnings
import zlib

import av
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageColor, ImageOps

from headcount import Counter
from headcount.errors import HeadcountError, ImageError
from headcount.media.discovery import find_files
from headcount.media.image_decoder import IMAGE_FORMATS, decode_image, load_image
from headcount.media.roi import load_mask
from support.factories import encode_image, write_file

pillow_heif.register_heif_opener()
pytestmark = pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin", "ignore:::PIL.Image")


def encode_rotated(photo, image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode_image(photo.transpose(Image.Transpose.ROTATE_90), image_format, exif=exif.tobytes(), quality=98)


def encode_padded_jpeg(photo):
    data = encode_image(photo, "JPEG", quality=98)
    return data.replace(b"\xff\xda", b"\0\0\0\xff\xda", 1)


ENCODINGS = {
    "gray": lambda photo: encode_image(photo.convert("L"), "PNG"),
    "rgba": lambda photo: encode_image(photo.convert("RGBA"), "PNG"),
    "palette": lambda photo: encode_image(photo.convert("L").convert("P"), "PNG"),
    "16-bit": lambda photo: encode_image(
        Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257), "PNG"
    ),
    "cmyk": lambda photo: encode_image(photo.convert("CMYK"), "JPEG", quality=98),
    "gray jpeg": lambda photo: encode_image(photo.convert("L"), "JPEG", quality=98),
    "progressive": lambda photo: encode_image(photo, "JPEG", quality=98, progressive=True),
    "trailing bytes": lambda photo: encode_image(photo, "JPEG", quality=98) + b"ftypmp42" * 99,
    "padded": encode_padded_jpeg,
    "bmp": lambda photo: encode_image(photo, "BMP"),
    "webp": lambda photo: encode_image(photo, "WEBP", lossless=True),
    "tiff": lambda photo: encode_image(photo, "TIFF"),
    "heic": lambda photo: encode_image(photo, "HEIF", quality=95),
    "avif": lambda photo: encode_image(photo, "AVIF", quality=98),
    "rotated heic": lambda photo: encode_rotated(photo, "HEIF"),
    "rotated jpeg": lambda photo: encode_rotated(photo, "JPEG"),
    "rotated png": lambda photo: encode_rotated(photo, "PNG"),
}


@pytest.fixture(scope="module", params=["synthetic", "street"])
def scene_and_counter(request, photo, counter):
    if request.param == "synthetic":
        return photo, Counter("mcnn-b")  # The default model does not count synthetic people.
    street = request.getfixturevalue("datasets") / "shanghaitech/part_B_final/train_data/images/IMG_1.jpg"
    return Image.fromarray(load_image(street).rgb[3:363, 3:483]), counter


@pytest.mark.parametrize("name", ENCODINGS)
def test_count_is_independent_of_the_encoding(name, scene_and_counter):
    photo, counter = scene_and_counter
    data = ENCODINGS[name](photo)
    assert np.abs(decode_image(data).to_gray().astype(int) - np.asarray(photo.convert("L"))).mean() < 1
    reference = photo.convert("L") if name in ("gray", "palette", "16-bit", "gray jpeg") else photo
    assert counter.count(data).count == pytest.approx(counter.count(encode_image(reference, "PNG")).count, rel=0.03)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(photo, image_format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encode_image(photo, image_format, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    assert np.abs(decode_image(data).rgb.astype(int) - expected).mean() < 1


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_corrupt_exif_does_not_prevent_decoding(photo, image_format):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Make: "A camera's maker", ExifTags.Base.Orientation: 6})
    wrong_type_exif = exif.tobytes().replace(b"\x01\x0f\0\x02\0\0\0\x11", b"\x01\x0f\0\x05\0\0\0\x01")
    assert wrong_type_exif != exif.tobytes()
    assert decode_image(encode_image(photo, image_format, exif=wrong_type_exif)).size_hw == (320, 240)
    assert decode_image(encode_image(photo, image_format, exif=b"Exif\0\0not a header")).size_hw == (240, 320)


@pytest.mark.parametrize("image_format", [*IMAGE_FORMATS, "AVIF", "HEIF"])
def test_corrupt_bytes_produce_pixels_or_an_image_error(photo, image_format):
    rng, data, error_count = np.random.default_rng(0), encode_image(photo.resize((32, 24)), image_format), 0
    for _ in range(150):
        corrupted = bytearray(data)
        corrupted[int(len(data) * rng.random() ** 3)] ^= 1 << rng.integers(5)
        try:
            assert decode_image(bytes(corrupted)).rgb.shape[2] == 3
        except ImageError:
            error_count += 1
    assert error_count


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_pixels_with_no_known_range_are_rejected(dtype):
    with pytest.raises(ImageError, match="no known range"):
        decode_image(encode_image(Image.fromarray(np.full((8, 8), 200, dtype)), "TIFF"))


def test_special_characters_in_relative_paths(headcount, tmp_path, photo, monkeypatch):
    monkeypatch.chdir(write_file(tmp_path / "a [1]/~lock.jpg", encode_image(photo, "JPEG")).parent)
    write_file(tmp_path / "a [1]/Thumbs.db", "ignored")
    for sources in (["*.jpg"], ["~lock.jpg", "Thumbs.db"]):
        assert [line["error"] for line in headcount("count", *sources, "--json").lines] == [None]


@given(st.sampled_from(["JPEG", "progressive", "PNG", "BMP", "WEBP", "TIFF", "GIF"]), st.floats(0, 0.98))
def test_truncated_file_is_rejected(photo, image_format, fraction):
    data = (
        encode_image(photo, "JPEG", progressive=True)
        if image_format == "progressive"
        else encode_image(photo, image_format)
    )
    with pytest.raises(ImageError):
        decode_image(data[: int(len(data) * fraction)])


@pytest.mark.parametrize("trailer", [b"\xff\xd9", bytes(50_000)], ids=["an end marker", "zeros"])
@pytest.mark.parametrize("has_padding", [False, True])
def test_truncated_jpeg_is_rejected_with_any_trailing_bytes(photo, trailer, has_padding):
    data = encode_padded_jpeg(photo) if has_padding else encode_image(photo, "JPEG")
    with pytest.raises(ImageError, match="truncated"):
        decode_image(data[: len(data) // 2] + trailer)


@pytest.mark.parametrize("side", [12_700, 40_000])
def test_header_that_declares_too_many_pixels_is_rejected(side):
    data = encode_image(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(ImageError, match="limit of 160 megapixels"):
        decode_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("array", [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 8, 3), np.uint8)])
def test_array_of_the_wrong_type_or_shape_is_rejected(array):
    with pytest.raises(ImageError, match="uint8 array of shape"):
        load_image(array)


NAMES = ["A.JPG", "b.jpeg", "c d.jpg", "café.jpg", "#1.jpg", "50%20.jpg", "a+b.jpg", "[x].jpg", "(y)/1.jpg", "_z/1.jpg"]


def test_each_image_is_counted_once_and_other_files_are_ignored(headcount, tmp_path, photo):
    for name in NAMES:
        write_file(tmp_path / name, encode_image(photo, "JPEG"))
    write_file(tmp_path / "png.jpg", encode_image(photo, "PNG"))
    for name in ("Thumbs.db", "._A.JPG", ".DS_Store", "notes.txt", ".thumbnails/a.jpg"):
        write_file(tmp_path / name, b"ignored")
    (tmp_path / "cycle").symlink_to(tmp_path)
    result = headcount("count", tmp_path, tmp_path / "[x].jpg", f"{tmp_path}/*.JPG", tmp_path / "_z", "--json")
    assert sorted(line["uri"] for line in result.lines) == sorted(str(tmp_path / n) for n in [*NAMES, "png.jpg"])
    assert all(line["error"] is None and line["count"] > 0 for line in result.lines)


def test_control_characters_in_names_are_escaped(headcount, tmp_path, photo):
    write_file(tmp_path / os.fsdecode(b"\x1b[2J\n\xe9.jpg"), encode_image(photo, "JPEG"))
    assert headcount("count", tmp_path).out.endswith("/\\x1b[2J\\n\\xe9.jpg\n")
    assert headcount("count", tmp_path, "--json").lines[0]["count"] > 0


def test_invalid_files_produce_error_rows_with_the_cause(headcount, tmp_path, photo):
    write_file(tmp_path / "corrupt.jpg", encode_image(photo, "JPEG")[:3000])
    write_file(tmp_path / "empty.jpg", b"")
    (tmp_path / "link.jpg").symlink_to("missing")
    write_file(tmp_path / "page.jpg", "<!DOCTYPE html><title>404</title>")
    result = headcount("count", tmp_path, "--json")
    assert result.status == 1
    for line, cause in zip(
        result.lines, ["truncated", "empty", "no such file", "not an image but an HTML page"], strict=True
    ):
        assert line["count"] is None
        assert cause in line["error"]
    assert headcount("count", tmp_path / "empty.jpg").matches_error("empty.jpg: the file is empty")


@pytest.mark.parametrize("name", ENCODINGS)
def test_pil_image_loads_like_its_file(name, photo, tmp_path):
    path = write_file(tmp_path / "image", ENCODINGS[name](photo))
    with Image.open(path) as pil_image:
        image = load_image(pil_image)
    assert np.array_equal(image.rgb, load_image(path).rgb)
    assert image.uri == str(path)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_pil_image_is_rotated_once_after_common_operations(photo, image_format):
    data = encode_rotated(photo, image_format)
    expected, pil_image = decode_image(data).rgb, Image.open(io.BytesIO(data))
    for variant in (pil_image, pil_image.convert("RGB"), ImageOps.exif_transpose(pil_image), pil_image):
        assert np.array_equal(load_image(variant).rgb, expected)


def test_pil_image_keeps_its_capture_time(photo):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2024:05:01 12:00:00"
    image = load_image(Image.open(io.BytesIO(encode_image(photo, "JPEG", exif=exif))))
    assert image.timestamp.isoformat() == "2024-05-01T12:00:00"


@pytest.mark.parametrize("mode", sorted(set(Image.MODES) - {"I", "F"}))
def test_pil_image_of_any_mode_is_converted_to_rgb(mode):
    if mode.startswith("I;16"):
        white = Image.frombytes(mode, (6, 4), b"\xff" * 48)
    else:
        white = Image.new("LA" if mode == "La" else "RGB", (6, 4), "white").convert(mode)
    rgb = load_image(white).rgb
    assert (rgb.shape, rgb.dtype) == ((4, 6, 3), np.uint8)
    assert rgb.min() >= 250


def test_empty_or_truncated_pil_image_is_rejected(photo):
    with pytest.raises(ImageError, match="no pixels"):
        load_image(Image.new("RGB", (0, 8)))
    with pytest.raises(ImageError, match="truncated"):
        load_image(Image.open(io.BytesIO(encode_image(photo, "JPEG")[:3000])))


def test_decoding_does_not_change_the_warning_filters(photo):
    data = encode_image(photo.convert("P"), "PNG", transparency=bytes(range(256)))
    with warnings.catch_warnings(action="error"):
        expected_filters = list(warnings.filters)
        decode_image(data)
        assert warnings.filters == expected_filters


def encode_quirky_jpeg(photo, quirks):
    """Encode a complete JPEG with deviations from the standard that cameras have, and that libjpeg warns about."""
    data = encode_image(
        photo, "JPEG", restart_marker_rows="restart padding" in quirks, progressive="progressive" in quirks
    )
    if "zero scan parameters" in quirks:
        data = data.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00", 1)
    if "restart padding" in quirks:
        data = data.replace(b"\xff\xd1", b"\x01" * 12 + b"\xff\xd1")
    if "jfif version" in quirks:
        data = data.replace(b"JFIF\0\1", b"JFIF\0\3", 1)
    return data


@pytest.mark.parametrize(
    "quirks",
    [
        ["zero scan parameters"],
        ["restart padding"],
        ["restart padding", "zero scan parameters", "jfif version"],
        ["restart padding", "progressive"],
    ],
)
def test_jpeg_with_a_camera_quirk_is_decoded_only_if_it_is_complete(photo, quirks):
    data = encode_quirky_jpeg(photo, quirks)
    expected = decode_image(encode_image(photo, "JPEG")).rgb
    assert np.array_equal(decode_image(data).rgb, expected)
    for end in (len(data) // 2, max(data.rfind(b"\xff\xd3"), 1000), len(data) - 40):
        for trailer in (b"", b"\xff\xd9", bytes(20_000) + b"\xff\xd9"):
            with pytest.raises(ImageError, match="truncated"):
                decode_image(data[:end] + trailer)


def encode_16_bits(samples, image_format):
    if samples.ndim == 2:
        return encode_image(Image.fromarray(samples), image_format)
    encoder = av.CodecContext.create(image_format.lower(), "w")
    encoder.height, encoder.width = samples.shape[:2]
    encoder.pix_fmt = "rgb48le" if image_format == "TIFF" else "rgb48be"
    return b"".join(map(bytes, [*encoder.encode(av.VideoFrame.from_ndarray(samples, "rgb48le")), *encoder.encode()]))


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_sensor_values_in_16_bits_decode_like_8_bits(photo, image_format, mode):
    pixels = np.asarray(photo.crop((0, 0, 96, 64)).convert(mode)).astype(np.uint16)
    pixels[0, 0] = 255
    expected = load_image(pixels.astype(np.uint8)).rgb
    for extra_bits in (0, 2, 4, 6, 8):
        samples = pixels << extra_bits | np.random.default_rng(0).integers(2**extra_bits, size=pixels.shape, dtype="u2")
        # Pillow rounds a PPM file's samples, and truncates the others.
        assert np.allclose(decode_image(encode_16_bits(samples, image_format)).rgb, expected, rtol=0, atol=1)
    for scale in (256, 257):  # A dark frame that uses the whole range stays dark.
        assert np.array_equal(decode_image(encode_16_bits(pixels // 8 * scale, image_format)).rgb, expected // 8)


@pytest.mark.parametrize("hidden_color", ["black", "white"])
@pytest.mark.parametrize("paint_color", ["white", "black", "blue"])
def test_mask_on_a_transparent_layer_covers_its_opaque_pixels(hidden_color, paint_color):
    layer, expected = Image.new("RGBA", (20, 10), (*ImageColor.getrgb(hidden_color), 0)), np.zeros((10, 20), bool)
    layer.paste(paint_color, (2, 3, 12, 9))
    expected[3:9, 2:12] = True
    for source in (
        layer,
        *(encode_image(variant, "PNG") for variant in (layer, layer.convert("LA"), layer.quantize())),
    ):
        assert np.array_equal(load_mask(source), expected)


def test_opaque_mask_with_an_alpha_channel_covers_its_bright_pixels():
    layer = Image.new("RGBA", (20, 10), "black")
    layer.paste("white", (0, 0, 5, 10))
    assert load_mask(encode_image(layer, "PNG")).mean() == 0.25


def test_file_over_the_size_limit_is_refused_before_it_is_read(tmp_path, counter):
    with (tmp_path / "a.jpg").open("wb") as file:
        file.truncate(10**12)  # A sparse file, which cannot be read into memory.
    with pytest.raises(ImageError, match="over the limit of 256 MB"):
        counter.count(tmp_path / "a.jpg")


def test_thumbnails_are_ignored_and_other_files_are_totaled_by_suffix(tmp_path):
    ignored_names = [
        "@eaDir/a.jpg/SYNOPHOTO_THUMB_XL.jpg",
        "x/@eaDir/b.mp4/SYNOVIDEO.jpg",
        "#recycle/c.jpg",
        "a.heat.jpg",
    ]
    for name in ("a.jpg", *ignored_names, "a.XYZ", "x/b.xyz", "index"):
        write_file(tmp_path / name, "data")
    for source in (tmp_path, f"{tmp_path}/**/*"):
        skipped = collections.Counter()
        assert [file.uri for file in find_files([source], skipped=skipped)] == [f"{tmp_path}/a.jpg"]
        assert skipped == {".xyz": 2, "": 1}
    assert len(list(find_files([tmp_path / "#recycle"]))) == 1
    with pytest.raises(HeadcountError, match=r"no images found.*1 \.xyz"):
        list(find_files([tmp_path / "x"]))
