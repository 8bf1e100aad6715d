"""Latents on the device: encoding, streaming and the captured step."""

import torch

from distgan.config.data import DataSettings
from distgan.data.loading.dataset import open_dataset
from distgan.data.loading.stream import Stream
from distgan.models.decoded import with_decoder
from distgan.sampling.generation import Renderer
from tests.latents import latent_set
from tests.mock_gpu.device import CUDA, captures, graphed, launches
from tests.networks import make_trainer


def test_latents_are_packed_trained_on_through_a_graph_and_decoded(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("distgan.data.packing.latents.start_runtime", lambda: CUDA)
    monkeypatch.setattr(torch.Tensor, "isfinite", lambda _: torch.tensor(True))  # the mock's kernels give zeros
    settings = DataSettings(path=str(latent_set(tmp_path)), resident=False, workers=0)
    dataset = open_dataset(settings)
    trainer = graphed(make_trainer("run.precision=auto", "augment.flip=true", spec=dataset.spec, runtime=CUDA))
    with Stream(dataset, settings, CUDA, seed=0, batch_size=8, pixels=True) as stream:
        for _ in range(3):
            trainer.advance(*next(stream))
        replay = launches(lambda: trainer.advance(*next(stream)))
    assert len(captures(capfd.readouterr().err)) == 1 and replay["GRAPH"] == 1 and not replay["SYNC"]
    render = Renderer(with_decoder(trainer.averaged_generator()), 16, "bf16")
    assert render(torch.zeros(2, *render.noise_shape), torch.arange(2)).shape == (2, 16, 16, 3)
