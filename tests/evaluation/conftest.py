import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from distgan.evaluation.downloads import INCEPTION_VARIABLE, Weights
from distgan.evaluation.extractors import networks as extractors
from tests.reference import made_once


class StandIn:
    """A random projection in Inception's place, for the tests of everything around the network."""

    is_standard = True
    sha256 = "stand-in"
    images_seen = 0

    def __init__(self, protocol, device, precision):
        random = torch.Generator().manual_seed(0)
        self.weights, self.widths = Weights(Path("stand-in"), self.sha256), {"inception": 16, "spatial": 8}
        self.projection = torch.randn(3 * 8 * 8, 24, generator=random) / 4
        self.classifier = torch.randn(10, 16, generator=random)

    def prepare(self, images):
        return F.adaptive_avg_pool2d(images.expand(-1, 3, -1, -1) / 255, 8)

    def __call__(self, prepared):
        StandIn.images_seen += len(prepared)
        features = (prepared.flatten(1).double() @ self.projection.double()).float()
        return {"inception": features[:, :16], "spatial": features[:, 16:]}


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    monkeypatch.setattr(extractors, "InceptionExtractor", StandIn)
    monkeypatch.setattr(StandIn, "images_seen", 0)
    monkeypatch.setenv("DISTGAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return StandIn


@pytest.fixture(scope="session")
def classifier_weights(inception_weights):
    """The test backbone with a seeded classifier, which the peers load too."""

    def add_classifier(path):
        weight = 0.1 * torch.randn(1008, 2048, generator=torch.Generator().manual_seed(0))
        torch.save(torch.load(inception_weights) | {"fc.weight": weight, "fc.bias": torch.ones(1008).cumsum(0)}, path)

    return made_once("inception-with-classifier.pth", add_classifier)


@pytest.fixture
def inception(classifier_weights, monkeypatch):
    monkeypatch.setenv(INCEPTION_VARIABLE, str(classifier_weights))
    return classifier_weights


@pytest.fixture
def server(tmp_path):
    """Serves `.folder` at `.url` on loopback, and lists the `.requests`."""
    folder, requests = tmp_path / "served", []
    folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(folder=folder, url=f"http://127.0.0.1:{http.server_port}", requests=requests)
        http.shutdown()
