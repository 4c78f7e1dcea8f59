import io
import itertools
import shutil
import ssl
import subprocess
from contextlib import closing

import av
import numpy as np
import pytest

from headcount.datasets.synthetic import draw_scene
from headcount.errors import SettingsError
from headcount.live import decoder
from headcount.live.config import STREAM_SCHEMES
from headcount.live.repeat_detector import RepeatDetector
from headcount.live.stream_reader import StreamReader
from headcount.live.urls import resolve_url
from support.live_servers import (
    HttpServer,
    RtspCamera,
    draw_frames,
    encode_jpeg,
    encode_video,
    find_free_port,
    send_response,
)
from support.processes import wait_until

FRAMES = draw_frames(20)


def open_reader(template):
    return closing(StreamReader(resolve_url(template, STREAM_SCHEMES, "stream_url")))


def assert_reads_scene(reader):
    rgb = wait_until(reader.read_frame).read_rgb()
    assert np.abs(rgb.astype(int) - FRAMES[0]).mean() < 8


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("rtsp://u:${V}@cam/a", "p@s/s#%", "rtsp://u:p%40s%2Fs%23%25@cam/a"),
        ("rtsp://${V}@cam/a", "user:pä", "rtsp://user:p%C3%A4@cam/a"),
        ("http://cam/a?key=${V}", "a&b", "http://cam/a?key=a%26b"),
        ("${V}", "RTSP://u:p@cam:554/a\n", "rtsp://u:p@cam:554/a"),
        ("rtsp://u:p@ss$@${V}/a b", "[::1]:554", "rtsp://u:p%40ss%24@[::1]:554/a%20b"),
    ],
)
def test_variables_are_expanded_and_encoded(monkeypatch, template, value, expected):
    monkeypatch.setenv("V", value)
    url = resolve_url(template, STREAM_SCHEMES, "key")
    assert url.value == expected
    assert f"{url} {url!r}".split()[0] in ("rtsp://cam", "http://cam", "rtsp://cam:554", "rtsp://[::1]:554")
    assert repr(url) == "SecretUrl()"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("rtsp://u:${UNSET_VARIABLE}@cam/4242", "UNSET_VARIABLE is not set"),
        ("rtsp://u:${4242@cam/", "expected a variable"),
        ("rtps://u:4242@cam/", "starts with rtsp://"),
        ("u:4242@cam/", "starts with rtsp://"),
        ("file:///4242", "starts with rtsp://"),
        ("rtsp://u:4242/x@cam/", "@ after its host"),
        ("rtsp://u:4242#x@cam/", "@ after its host"),
        ("rtsp://u:x@4242/y@cam/", "ambiguous"),
        ("rtsp://u:4242@/a", "expected a host name"),
        ("rtsp://u:4242@cam:99999/a", "port from 1 to 65535"),
        ("rtsp://u:4242@my cam/a", "expected a host name"),
        ("rtsp://u:4242@[1]/a", "not an IPv6 address"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(template, cause):
    with pytest.raises(SettingsError, match=cause) as caught:
        resolve_url(template, STREAM_SCHEMES, "key")
    assert "4242" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bf": "2"},
        {"intra-refresh": "1"},
        {"keyframe_interval": 500},
        {"codec": "libx265", "x265-params": "log-level=none:pools=none:bframes=0"},
    ],
    ids=str,
)
@pytest.mark.parametrize("step", [1, 13])
def test_lazy_decoding_gives_the_newest_frame_exactly(monkeypatch, options, step):
    monkeypatch.setattr(decoder, "_MAX_BUFFER_PACKETS", 11)
    frames = [np.roll(FRAMES[index % 10], 2 * index, axis=1) for index in range(60)]
    video = encode_video(frames, **{"keyframe_interval": 8} | options)
    with av.open(io.BytesIO(video)) as container:
        expected = {frame.pts: frame.to_ndarray() for frame in container.decode()}
    timestamps, decoded_count = sorted(expected), 0
    with av.open(io.BytesIO(video)) as container:
        lazy_decoder = decoder.LazyDecoder(container.streams.video[0])
        for index, packet in enumerate(packet for packet in container.demux() if packet.size):
            lazy_decoder.add_packet(packet)
            if index % step == step - 1 and (frame := lazy_decoder.decode_newest()):
                decoded_count += 1
                assert np.array_equal(frame.to_ndarray(), expected[frame.pts])
                assert index - timestamps.index(frame.pts) <= (3 if "bf" in options else 0)
    assert decoded_count >= 60 // step * (0.5 if "intra-refresh" in options else 0.9)


def test_a_frozen_image_is_a_repeat_despite_encoding_and_a_clock():
    def list_repeats(frames):
        with av.open(io.BytesIO(encode_video(frames))) as container:
            decoded_frames = [frame.to_ndarray(format="rgb24") for frame in container.decode()]
        detector = RepeatDetector()
        return [detector.add_frame(rgb) for rgb in decoded_frames[10::7]][1:]

    scene = np.asarray(draw_scene(np.random.default_rng(0), 2, (240, 320))[0].convert("RGB"))
    with_clock, with_person = (np.repeat(scene[None], 50, axis=0) for _ in range(2))
    for index in range(50):
        with_clock[index, 2:12, index : index + 10] = 255
        with_person[index, 100:106, 2 * index : 2 * index + 4] = 0
    assert all(list_repeats(with_clock))
    assert not any(list_repeats(with_person))
    assert not any(list_repeats(draw_frames(2, 50)))  # Only sensor noise.


def test_rtsp_reconnects_at_a_new_resolution(rtsp_server, monkeypatch):
    monkeypatch.setenv("PASSWORD", "s3cr@t#1")
    address = f"127.0.0.1:{rtsp_server.port}/north"
    with open_reader(f"rtsp://viewer:${{PASSWORD}}@{address}") as reader:
        wait_until(lambda: "404" in (reader.error or ""))
        with closing(RtspCamera(f"rtsp://{address}", encode_video(FRAMES))):
            assert_reads_scene(reader)
        wait_until(lambda: reader.error)
        assert "s3cr" not in reader.error
        with closing(RtspCamera(f"rtsp://{address}", encode_video(draw_frames(5, size_hw=(240, 320))))):
            wait_until(lambda: (frame := reader.read_frame()) and frame.read_rgb().shape == (240, 320, 3))


def test_http_streams_and_snapshots(http_server):
    jpeg, transport_stream = encode_jpeg(FRAMES[0]), encode_video(FRAMES * 5, container_format="mpegts")
    part = b"--f\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)
    urls = {
        http_server.add_stream(
            "/a", "multipart/x-mixed-replace;boundary=f", lambda: itertools.repeat(part), 0.02
        ): False,
        http_server.add_stream("/b", "video/mp2t", lambda: itertools.repeat(transport_stream), 0.1): False,
        http_server.add_snapshot("/c.jpg", lambda: FRAMES[0]): True,
        http_server.add_snapshot("/d.cgi", lambda: FRAMES[0], "u:p@ss").replace("//", "//u:p@ss@") + "?c=1": True,
    }
    for url, is_snapshot in urls.items():
        with open_reader(url) as reader:
            assert_reads_scene(reader)
            assert reader.is_snapshot == is_snapshot


def test_connection_errors_name_the_cause_and_no_secret(http_server, tmp_path):
    http_server.add_snapshot("/4242", lambda: FRAMES[0], "u:other")
    http_server.routes["/page"] = lambda request: send_response(request, b"<html>Sign in</html>")
    (tmp_path / "local.ts").write_bytes(encode_video(FRAMES, container_format="mpegts"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile://{tmp_path}/local.ts\n#EXT-X-ENDLIST\n".encode()
    http_server.routes["/list.m3u8"] = lambda request: send_response(request, playlist)
    for address, cause in {
        f"127.0.0.1:{http_server.port}/4242": "401",
        f"127.0.0.1:{http_server.port}/page": "not a video",
        f"127.0.0.1:{http_server.port}/list.m3u8": "not a video",
        f"127.0.0.1:{find_free_port()}/": "Connection refused",
    }.items():
        with open_reader(f"http://u:s3cret@{address}?key=s3cret") as reader:
            error = wait_until(lambda: reader.error)
            assert cause in error
            assert "s3cret" not in error
            assert reader.read_frame() is None


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_certificates_are_verified(tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate"
    subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *subject], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    with closing(HttpServer(context)) as server:
        url = server.add_snapshot("/a.jpg", lambda: FRAMES[0])
        with open_reader(url) as reader:
            wait_until(lambda: reader.error or reader.read_frame())
            assert "certificate" in reader.error
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate"))
        with open_reader(url) as reader:
            assert_reads_scene(reader)
