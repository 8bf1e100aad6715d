# From "Magnitude-preserving Discriminators Enable Efficient GANs". The number of steps is our choice.
generator: {architecture: r3gan2, width: 512, depth: 4, group_width: 32, z_dim: 64, embedding: 64}
discriminator: {architecture: r3gan2, width: 512, depth: 4, group_width: 32}
train:
  steps: 488281
  batch_size: 512
  g_reals: own
  bn_group: 1  # there is no BN, so a pass may have any size
  ema_widths: [0.05, 0.01, 0.1]
optim: {g_lr: 0.01, d_lr: 0.01, betas: [0, 0.9]}
loss: {adversarial: relativistic, r1: 0.0025, penalty_every: 1, penalty_at: original}
augment: {flip: true, policy: [ada], probability: 0.55, paired: true}
burn_in: {images: 20000000, curve: power, warmup: 0.05, rate: 0.2, steepness: 8, tail: 0.5888, gamma: 4, beta2_gap: 0.1}
