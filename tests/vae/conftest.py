import pytest

from distgan.bench.inputs import write_random_vae
from tests.latents import latent_set


@pytest.fixture(scope="session")
def latents(tmp_path_factory):
    """40 images of 16 pixels as latents of 8×8×5, beside `vae` and `images.npz`."""
    return latent_set(tmp_path_factory.mktemp("latents"), count=40, channels=5)


@pytest.fixture(scope="session")
def vae(latents):
    return latents.with_name("vae")


@pytest.fixture(scope="session")
def images(latents):
    return latents.with_name("images.npz")


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """Wide enough for the fast convolutions."""
    write_random_vae(folder := tmp_path_factory.mktemp("wide"), factor=2, width=64)
    return folder
