"""Cameras, a webhook and a broker on loopback, for the tests and benchmarks of `watch`."""

import base64
import io
import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
from PIL import Image

from headcount.datasets.synthetic import draw_scene
from support.processes import wait_until


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class ServerProcess:
    """A program that can be killed, and started again on the same port."""

    def __init__(self, name, port, arguments):
        if not (executable := shutil.which(name)):
            pytest.skip(f"needs {name}")
        self.port, self._command = port, [executable, *map(str, arguments)]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port))

    def close(self):
        self.process.kill()
        self.process.wait()


def start_mediamtx(directory, password=None):
    """With a `password`, reading needs the user "viewer"."""
    port, publish, read = find_free_port(), {"action": "publish"}, {"action": "read"}
    users = [{"user": "any", "permissions": [publish] if password else [publish, read]}]
    users += [{"user": "viewer", "pass": password, "permissions": [read]}] if password else []
    config = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "readTimeout": "1h",  # A stalled publisher stays connected.
        "authInternalUsers": users,
        "paths": {"all_others": {}},
    }
    (directory / "mediamtx.yml").write_text(json.dumps(config))
    return ServerProcess("mediamtx", port, [directory / "mediamtx.yml"])


def start_mosquitto(directory):
    port = find_free_port()
    (directory / "mosquitto.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\n")
    return ServerProcess("mosquitto", port, ["-c", directory / "mosquitto.conf"])


def draw_frames(head_count, frame_count=10, size_hw=(120, 160), seed=0):
    """Return frames of one synthetic scene that differ by sensor noise."""
    generator = np.random.default_rng(seed)
    scene = np.asarray(draw_scene(generator, head_count, size_hw)[0], np.float32)
    return [(scene + generator.normal(0, 3, scene.shape)).clip(0, 255).astype(np.uint8) for _ in range(frame_count)]


def encode_video(frames, frame_rate=10, keyframe_interval=5, container_format="mp4", codec="libx264", **options):
    """Encode RGB arrays, by default as a surveillance camera does: H.264 with no B-frames."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", container_format) as container:
        defaults = {"preset": "veryfast", "bf": "0", "threads": "1"}
        defaults |= {"sc_threshold": "0"} if codec == "libx264" else {}
        stream = container.add_stream(codec, frame_rate, defaults | {"g": str(keyframe_interval)} | options)
        for index, rgb in enumerate(frames):
            if not index:
                stream.cctx.height, stream.cctx.width = rgb.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        container.mux(stream.encode(None))
    return buffer.getvalue()


def encode_jpeg(rgb):
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


class RtspCamera:
    """Publishes a video to an RTSP server in real time and in a loop, without encoding.

    A new `video` of the same size starts at the next keyframe. `switched_at` is the POSIX time at which it did.
    """

    def __init__(self, url, video):
        self.url, self.video, self.is_stalled, self.switched_at = url, video, False, None
        self.start()

    def start(self):
        self._stop_request = threading.Event()
        self._thread = threading.Thread(target=self._publish_video, daemon=True)
        self._thread.start()

    def close(self):
        self._stop_request.set()
        self._thread.join()

    def _iter_packets(self):
        video = None
        while True:
            if video is not self.video:
                video, self.switched_at = self.video, time.time()
            with av.open(io.BytesIO(video)) as source:
                for packet in source.demux():
                    if packet.is_keyframe and video is not self.video:
                        break
                    if packet.size:
                        yield packet

    def _publish_video(self):
        with (
            av.open(io.BytesIO(self.video)) as source,
            av.open(self.url, "w", "rtsp", {"rtsp_transport": "tcp"}) as output,
        ):
            stream = output.add_stream_from_template(source.streams.video[0])
            frame_interval, start_time = 1 / source.streams.video[0].average_rate, time.monotonic()
            for index, packet in enumerate(self._iter_packets()):
                if self._stop_request.wait(start_time + index * frame_interval - time.monotonic()):
                    return
                packet.time_base, packet.stream = Fraction(frame_interval), stream
                packet.pts = packet.dts = index
                packet.duration = 1
                if not self.is_stalled:
                    output.mux(packet)


class HttpServer:
    """A webhook that records each POST, and cameras: `routes` maps a path to a function of the request handler."""

    def __init__(self, ssl_context=None):
        self._ssl_context = ssl_context
        self.port, self.routes, self.posts, self.get_post_status = find_free_port(), {}, [], lambda event: 200
        self.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{self.port}"
        self.start()

    @property
    def events(self):
        return [event for event, _, status in self.posts if status == 200]

    def start(self):
        server = self

        class Handler(BaseHTTPRequestHandler):
            def handle(self):
                with suppress(OSError):
                    super().handle()

            def do_GET(self):
                server.routes.get(self.path.partition("?")[0], lambda _: self.send_error(404))(self)

            def do_POST(self):
                event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = server.get_post_status(event)
                server.posts.append((event, self.headers, status))
                send_response(self, b"", status=status, Location="/redirected")

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if self._ssl_context:
            self._server.socket = self._ssl_context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def add_snapshot(self, path, get_rgb, credentials=None):
        def send_snapshot(request):
            expected = credentials and f"Basic {base64.b64encode(credentials.encode()).decode()}"
            if credentials and request.headers["Authorization"] != expected:
                send_response(request, b"", status=401, **{"WWW-Authenticate": 'Basic realm="camera"'})
            else:
                send_response(request, encode_jpeg(get_rgb()), **{"Content-Type": "image/jpeg"})

        self.routes[path] = send_snapshot
        return self.url + path

    def add_stream(self, path, content_type, iter_chunks, interval_seconds):
        def send_stream(request):
            request.send_response(200)
            request.send_header("Content-Type", content_type)
            request.end_headers()
            for chunk in iter_chunks():
                request.wfile.write(chunk)
                time.sleep(interval_seconds)

        self.routes[path] = send_stream
        return self.url + path


def send_response(request, body, status=200, **headers):
    request.send_response(status)
    for name, value in {"Content-Length": len(body), **headers}.items():
        request.send_header(name, value)
    request.end_headers()
    request.wfile.write(body)


class MqttSubscriber:
    def __init__(self, port):
        from paho.mqtt.client import CallbackAPIVersion, Client

        self.messages, subscribed = [], threading.Event()
        self._client = Client(CallbackAPIVersion.VERSION2)
        self._client.on_connect = lambda client, *_: client.subscribe("#", qos=1)
        self._client.on_subscribe = lambda *_: subscribed.set()
        self._client.on_message = lambda *arguments: self.messages.append((arguments[2].topic, arguments[2].payload))
        self._client.reconnect_delay_set(0.05, 0.05)
        self._client.connect("127.0.0.1", port)
        self._client.loop_start()
        assert subscribed.wait(30)

    def get_documents(self, topic):
        return [json.loads(payload) for name, payload in self.messages if name == topic and payload]

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()
