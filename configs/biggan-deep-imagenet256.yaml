# The 256-pixel BigGAN-deep, with the widths of google/compare_gan, trained by Brock's recipe.
extends: biggan-deep-imagenet128
data: {size: 256}
