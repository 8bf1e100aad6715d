# Miyato and Koyama's ImageNet recipe, from pfnet-research/sngan_projection.
extends: sngan-cifar10
data: {size: 128}
discriminator: {width: 64, head_bias: true}
train: {steps: 450000}
optim: {decay_start: 400000}
snapshot: {every: 10000}
