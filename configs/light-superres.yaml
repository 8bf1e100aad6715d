# Learns to enlarge photographs four times in minutes. See docs/training.md.
extends: light
generator: {architecture: light_superres, width: 32, depth: 4, z_dim: 8}
discriminator: {width: 16}
optim: {d_lr: 1.0e-3, betas: [0.7, 0.99]}
loss: {sketch: 0, reconstruction: 60}
