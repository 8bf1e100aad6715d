# R3GAN2 S, for ImageNet packed at 256 pixels with FLUX.2's VAE. Another VAE needs another γ. The steps are our choice.
extends: r3gan2-cifar10
data: {size: 256, latents: true}
train: {steps: 244141, batch_size: 4096, ema_widths: [0.1, 0.05, 0.15, 0.2]}
loss: {r1: 0.5}
augment: {flip: false, policy: [ada-latent], probability: 0.3}
burn_in: {images: 200000000, rate: 0.4, steepness: 5, tail: 5.142857, beta2_gap: 0.5}
checkpoint: {every: 1000}
log: {every: 10}
