# R3GAN on ImageNet at 32 pixels: 1,000 million images.
extends: r3gan-cifar10
data: {size: 32}
generator: {width: 1536, group_width: 32}
discriminator: {width: 1536, group_width: 32}
train: {steps: 244141, batch_size: 4096, ema_half_life: 50000000}
loss: {r1: 0.5, r2: 0.5}
augment: {probability: 0.5}
burn_in: {images: 200000000}
checkpoint: {every: 1000}
log: {every: 10}
