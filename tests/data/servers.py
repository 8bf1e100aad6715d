"""Servers on loopback that drop connections."""

import http.server
import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from pathlib import Path


class Files(http.server.SimpleHTTPRequestHandler):
    """Python's file server, with ranges if `server.ranges`. `server.log` gets each path that is fetched."""

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.folder)

    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        if server.token and not self.path.endswith(server.token):
            return self.send_error(403)
        if not path.is_file():
            return super().do_GET()
        server.log.append(path.name)
        fails = server.fail_every and len(server.log) % server.fail_every == 0
        if fails and len(server.log) % 2:
            return self.send_error(503)
        whole = data = path.read_bytes()
        wanted = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and int(wanted[1]) >= len(whole):
            return self.send_error(416)
        self.send_response(206 if wanted else 200)
        if wanted:
            data = whole[int(wanted[1]) : int(wanted[2]) + 1]
            self.send_header("Content-Range", f"bytes {wanted[1]}-{int(wanted[1]) + len(data) - 1}/{len(whole)}")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fails else data)

    def log_message(self, *_):
        pass


class Relay(socketserver.BaseRequestHandler):
    """Passes a connection on to `server.target`, and cuts every third one in the middle of a long answer."""

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            threading.Thread(target=self.pump, args=(self.request, upstream, False), daemon=True).start()
            self.pump(upstream, self.request, True)

    def pump(self, source, sink, answers):
        with suppress(OSError):
            while data := source.recv(65536):
                if answers and len(data) > 3000:
                    self.server.log.append(len(data))
                    if len(self.server.log) % 3 == 1:
                        sink.sendall(data[:2000])
                        break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128
    ranges, fail_every, token = True, 0, ""


@contextmanager
def serving(handler, **attributes):
    with Server(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes, log=[], url=f"http://127.0.0.1:{server.server_address[1]}")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
