# The BigGAN paper's 256-pixel networks, trained by Brock's recipe.
extends: biggan-imagenet128
data: {size: 256}
generator: {z_dim: 140, attention: [128]}
