# From "The GAN is dead; long live the GAN!" (Huang et al., 2024): 250 million images.
generator: {architecture: r3gan, width: 768, z_dim: 64, embedding: 64}
discriminator: {architecture: r3gan, width: 768}
train:
  steps: 488281
  batch_size: 512
  g_reals: own
  bn_group: 1  # there is no BN, so a pass may have any size
  ema_half_life: 5000000
  ema_start: 0
  ema_ramp: 0.3  # it never binds in the full recipe, and keeps the average of a short run fresh
optim: {g_lr: 2.0e-4, d_lr: 2.0e-4, betas: [0, 0.9]}
loss: {adversarial: relativistic, r1: 0.05, r2: 0.05, penalty_every: 1, penalty_at: original}
augment: {flip: true, policy: [ada], probability: 0.55}
burn_in: {images: 20000000, rate: 0.25, gamma: 0.1, beta2_gap: 0.1}
