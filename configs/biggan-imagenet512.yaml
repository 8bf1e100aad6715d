# The BigGAN paper's 512-pixel networks, trained by Brock's recipe.
extends: biggan-imagenet128
data: {size: 512}
generator: {z_dim: 160}
