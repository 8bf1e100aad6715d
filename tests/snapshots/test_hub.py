"""Hub names, against a small Hub on loopback."""

import hashlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from distgan import load_generator
from tests.helpers import HUB_DEFAULTS, free_port, refusal, run

COMMIT = "a" * 40
SCRIPT = """
import sys, torch, distgan
for name in sys.argv[2:]:
    torch.save(distgan.load_generator(name)(torch.ones(2, 12), torch.tensor([0, 3])), sys.argv[1])
"""


@pytest.fixture
def hub(model, tmp_path):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            *repository, name = self.path.split("/")
            known = "/".join(repository) in (f"/ada/pets/resolve/{revision}" for revision in ("main", "v1", COMMIT))
            content = (model / name).read_bytes() if known else b""
            self.send_response(200 if known else 404)
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}
            for header in (headers if known else {"X-Error-Code": "RepoNotFound"}).items():
                self.send_header(*header)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        yield {"HF_ENDPOINT": address, "HF_HOME": tmp_path / "hf", "NO_PROXY": "127.0.0.1", **HUB_DEFAULTS}, asked
        server.shutdown()


def test_a_hub_name_loads_and_then_works_offline(model, tmp_path, hub):
    environment, asked = hub
    expected = load_generator(model)(torch.ones(2, 12), torch.tensor([0, 3]))
    run([sys.executable, "-c", SCRIPT, "first.pt", "ada/pets", "hf:ada/pets@v1"], environment, tmp_path)
    assert f"/ada/pets/resolve/{COMMIT}/generator.safetensors" in asked and "/ada/pets/resolve/v1/config.json" in asked
    run([sys.executable, "-c", SCRIPT, "second.pt", "ada/pets"], environment | {"HF_HUB_OFFLINE": 1}, tmp_path)
    assert all(torch.equal(torch.load(tmp_path / name), expected) for name in ("first.pt", "second.pt"))


def test_a_name_that_is_neither_here_nor_there(tmp_path, hub):
    environment = hub[0] | {"HF_TOKEN": "hf_secret"}
    message = refusal("sample", "runs/a", "--out", "grid.png", env=environment, cwd=tmp_path)
    assert "no run or snapshot at 'runs/a'" in message and "Hub" in message and "hf_secret" not in message


def test_with_no_network_a_mistyped_path_is_not_retried(tmp_path, hub):
    environment = hub[0] | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    message = refusal("sample", "runs/a", "--out", "grid.png", env=environment, cwd=tmp_path)
    assert message.startswith("error: There is no run or snapshot at 'runs/a'") and "cannot be reached" in message
