"""The VAE in 16 bits, eager and compiled."""

import pytest
import torch
from torch.testing import assert_close

from distgan.vae.files import find_vae
from distgan.vae.networks import Encoder
from tests.latents import as_input, decoder_of, diffusers_vae, pixels_of


@pytest.mark.gpu
@pytest.mark.parametrize("pixels", [0, 2**40])
def test_the_encoder_and_the_decoder_on_a_gpu(wide, pixels):
    images, oracle, encoder = pixels_of(5, 64), diffusers_vae(wide), Encoder(find_vae(str(wide)), torch.device("cuda"))
    encoder.prepare_for(pixels)
    expected = oracle.encode(as_input(images)).latent_dist.mean
    found = encoder(images).permute(0, 3, 1, 2)[:, :4].float().cpu()
    assert encoder.compiled == bool(pixels) and (found - expected).norm() < 0.05 * expected.norm()
    decoded = decoder_of(wide, 4).cuda()(expected.cuda()).cpu()
    assert_close(decoded, oracle.decode(expected).sample.clamp(-1, 1), rtol=0, atol=0.02)
