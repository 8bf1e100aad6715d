# A small BigGAN that learns an easy 32-pixel set in minutes on two CPU cores.
generator: {width: 16, multipliers: [4, 4, 2, 1], z_dim: 64, split_z: true, embedding: 16, spectral_norm: false}
discriminator: {width: 16, multipliers: [1, 2, 4, 4], pool_to_4: true}
train: {steps: 2000, batch_size: 32, fake_conditions: copied, ema_decay: 0.97, ema_start: 0}
optim: {g_lr: 1.0e-3, d_lr: 2.0e-3, betas: [0, 0.99]}
checkpoint: {every: 500}
snapshot: {every: 250}
