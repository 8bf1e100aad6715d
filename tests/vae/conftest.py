import pytest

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
