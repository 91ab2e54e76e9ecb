"""A loopback HTTP server with range requests, traffic counters and fault injection."""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TRUNCATE_BODY, DROP_CONNECTION, IGNORE_RANGE = "truncate-body", "drop-connection", "ignore-range"


class FileServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, directory, tls_context=None):
        super().__init__(("127.0.0.1", 0), RangeRequestHandler)
        self.directory, self.requests, self.bytes_sent = directory, [], 0
        self.scheme, self.client_ports = "https" if tls_context else "http", set()
        # `get_fault` returns None, a fault constant, an HTTP status code, or a (status code, headers) tuple.
        self.get_fault = lambda request: None
        if tls_context:
            self.socket = tls_context.wrap_socket(self.socket, server_side=True)

    def handle_error(self, *_):
        pass  # clients may reset idle connections

    def build_url(self, relative_path, credentials=""):
        return f"{self.scheme}://{credentials}127.0.0.1:{self.server_port}/{relative_path}"


class RangeRequestHandler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.client_ports.add(self.client_address[1])
        fault, path = self.server.get_fault(self), self.server.directory / unquote(urlsplit(self.path).path)[1:]
        self.close_connection = fault in (DROP_CONNECTION, TRUNCATE_BODY)
        if fault == DROP_CONNECTION:
            return
        if isinstance(fault, tuple):
            self.send_response(fault[0])
            for header_name, header_value in {"Content-Length": "0", **fault[1]}.items():
                self.send_header(header_name, header_value)
            self.end_headers()
            return
        if isinstance(fault, int) or not path.is_file():
            self.send_error(fault if isinstance(fault, int) else 404)
            return
        file_size_bytes, range_match = (
            path.stat().st_size,
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")),
        )
        start_offset, stop_offset = 0, file_size_bytes
        if range_match and fault != IGNORE_RANGE:
            start_offset, stop_offset = int(range_match[1]), min(int(range_match[2]) + 1, file_size_bytes)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start_offset}-{stop_offset - 1}/{file_size_bytes}")
        else:
            self.send_response(200)
        with path.open("rb") as stream:
            stream.seek(start_offset)
            content = stream.read(max(stop_offset - start_offset, 0))
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        if self.command == "HEAD":
            return
        self.server.bytes_sent += len(content)
        with suppress(ConnectionError):
            self.wfile.write(content[: len(content) // 2] if fault == TRUNCATE_BODY else content)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def serve_directory(directory, tls_context=None):
    with FileServer(directory, tls_context) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
