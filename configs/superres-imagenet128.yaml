# The projection paper's super-resolution from 32 to 128 pixels, from the branch `sr` of pfnet-research/sngan_projection.
data: {size: 128}
generator: {architecture: superres, width: 64, z_dim: 128, spectral_norm: false, init: glorot, bn_eps: 2.0e-5}
discriminator: {architecture: superres, width: 64, wide: false, init: glorot}
train: {steps: 100000, batch_size: 16, d_steps: 5, ema_decay: 0}
optim: {g_lr: 2.0e-4, d_lr: 2.0e-4, betas: [0, 0.9], schedule: linear, decay_start: 50000}
augment: {dequantise: true}
