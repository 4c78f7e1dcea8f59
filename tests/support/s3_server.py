"""A real S3 server (MinIO if installed, otherwise moto) behind a fault-injecting proxy."""

import http.client
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3

from support.processes import wait_until

ACCESS_KEY_ID, SECRET_ACCESS_KEY = "AKIAHEADCOUNTTESTKEY", "a-secret-that-must-never-be-shown"
BUCKET_NAME = "crowds"


class S3Server:
    """Serves the bucket `BUCKET_NAME` on loopback. `environment` routes clients through the proxy.

    The proxy calls `inject_fault(method, path)` for each request. It returns None for no fault, "truncate" to send half
    of the response body, "drop" to close the connection without a response, or `(http_status, s3_error_code)`,
    optionally with a message. `rewrite_body(request_headers, body)` can replace the body of a GET response.
    """

    __slots__ = (
        *("_process", "_proxy", "bucket", "directory", "environment"),
        *("inject_fault", "is_minio", "latency_seconds", "port", "rewrite_body"),
    )

    def __init__(self, directory):
        self.directory, self.is_minio = directory, bool(shutil.which("minio"))
        self.reset_hooks()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.start()
        self._proxy = _ProxyServer(("127.0.0.1", 0), _ProxyHandler)
        self._proxy.s3 = self
        threading.Thread(target=self._proxy.serve_forever, daemon=True).start()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._proxy.server_port}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET_ACCESS_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        session = boto3.Session(ACCESS_KEY_ID, SECRET_ACCESS_KEY, region_name="us-east-1")
        resource = session.resource("s3", endpoint_url=f"http://127.0.0.1:{self.port}")  # Bypasses the proxy.
        self.bucket = resource.create_bucket(Bucket=BUCKET_NAME)

    def reset_hooks(self):
        self.inject_fault, self.rewrite_body, self.latency_seconds = lambda method, path: None, None, 0

    def start(self):
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        if self.is_minio:
            command = ["minio", "server", "--address", f"127.0.0.1:{self.port}", "-S", self.directory / "certs"]
            command += [self.directory / "data"]
        environment = os.environ | {
            "MINIO_ROOT_USER": ACCESS_KEY_ID,
            "MINIO_ROOT_PASSWORD": SECRET_ACCESS_KEY,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        self._process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(self._is_ready)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self._proxy.shutdown()
        self._proxy.server_close()
        self.kill()

    def upload_directory(self, directory, prefix):
        """Upload every file under `directory`, and return the URI of `prefix`."""
        for path in directory.rglob("*"):
            if path.is_file():
                self.bucket.put_object(Key=f"{prefix}/{path.relative_to(directory)}", Body=path.read_bytes())
        return f"s3://{BUCKET_NAME}/{prefix}"

    def _is_ready(self):
        with suppress(OSError):
            connection = http.client.HTTPConnection("127.0.0.1", self.port)
            connection.request("GET", "/minio/health/cluster" if self.is_minio else "/")
            return connection.getresponse().status == 200


class _ProxyServer(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        """Suppress the traceback. While the upstream server is down, the client sees a closed connection."""


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self):
        s3, request_body = self.server.s3, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(s3.latency_seconds)
        fault = s3.inject_fault(self.command, self.path)
        if isinstance(fault, tuple):  # As on AWS, the error body contains the access key.
            status, error_code, message = (*fault, ACCESS_KEY_ID)[:3]
            body = f"<Error><Code>{error_code}</Code><Message>{message}</Message></Error>".encode()
            headers = [("Content-Length", len(body))]
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", s3.port)
            request_headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            upstream.request(self.command, self.path, request_body, request_headers)
            with upstream.getresponse() as response:
                status, headers, body = response.status, response.getheaders(), response.read()
            upstream.close()
            headers = [header for header in headers if header[0].lower() not in ("connection", "transfer-encoding")]
            if s3.rewrite_body and self.command == "GET":
                body = s3.rewrite_body(self.headers, body)
                headers = [header for header in headers if header[0].lower() != "content-length"]
            if not any(name.lower() == "content-length" for name, _ in headers):
                headers.append(("Content-Length", len(body)))
        self.close_connection = fault in ("truncate", "drop")
        if fault == "drop":  # The server has executed the request, but the client receives no response.
            return
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == "truncate" else body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = forward_request

    def log_message(self, *arguments):
        pass
