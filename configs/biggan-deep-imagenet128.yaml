# BigGAN-deep, trained by Brock's recipe for it, from ajbrock/BigGAN-PyTorch.
extends: biggan-imagenet128
generator: {architecture: deep, width: 128, depth: 2, z_dim: 128, split_z: false}
discriminator: {architecture: deep, width: 128, depth: 2}
