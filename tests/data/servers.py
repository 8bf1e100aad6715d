"""Servers on loopback that drop connections."""

import http.server
import json
import re
import socket
import socketserver
import threading
import urllib.parse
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


class Hub(Files):
    """The routes that huggingface_hub asks for, of one private data set. `server.calls` gets those of the API.

    A listing comes in pages of 1,000 that link to the next, and a download redirects to a signed address.
    """

    ROUTE = re.compile(r"(/api)?/datasets/lab/set(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")

    def do_GET(self):
        path, _, query = self.path.partition("?")
        if path.startswith("/cdn/"):
            self.path = self.path.removeprefix("/cdn")
            return super().do_GET()
        if path.startswith("/api/"):
            self.server.calls.append(self.path)
        route = self.ROUTE.fullmatch(path)
        if not route or self.headers["Authorization"] != "Bearer dummy":
            return self.answer(401, {"error": "Invalid username or password."}, {"X-Error-Code": "RepoNotFound"})
        _, action, revision, name = route.groups()
        if revision not in (None, self.server.revision):
            return self.answer(404, {}, {"X-Error-Code": "RevisionNotFound"})
        target = Path(self.server.folder, urllib.parse.unquote(name or ""))
        if not (target.is_file() if action == "resolve" else target.is_dir()):
            return self.answer(404, {}, {"X-Error-Code": "EntryNotFound"})
        if action == "resolve":
            return self.answer(302, {}, {"Location": f"/cdn/{name}?Signature=a%2Fb"})
        if action == "tree":
            return self.list_page(target, path, dict(urllib.parse.parse_qsl(query)))
        self.answer(200, {"id": "lab/set", "sha": "0" * 40})

    def list_page(self, folder, route, query):
        paths = sorted(folder.rglob("*") if query["recursive"].lower() == "true" else folder.iterdir())
        start = int(query.get("cursor", 0))
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(self.server.folder)),
                "size": path.stat().st_size,
                "oid": str(path.stat().st_mtime_ns),
            }
            for path in paths[start : start + 1000]
        ]
        following = f"{self.server.url}{route}?{urllib.parse.urlencode(query | {'cursor': start + 1000})}"
        self.answer(200, entries, {"Link": f'<{following}>; rel="next"'} if paths[start + 1000 :] else {})

    def answer(self, status, value, headers=()):
        self.send_response(status)
        for header in dict(headers).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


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
    ranges, fail_every, token, revision = True, 0, "", "main"


@contextmanager
def serving(handler, **attributes):
    with Server(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes, log=[], calls=[], url=f"http://127.0.0.1:{server.server_address[1]}")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
