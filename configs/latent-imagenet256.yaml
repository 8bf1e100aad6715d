# CAT-M/2: GAT's transformers in a VAE's latents, judged at four scales. Its authors give FID 1.93 after 40 epochs.
data: {latents: true, latent_std: 0.85}
generator: {architecture: transformer, width: 768, depth: 24, z_dim: 64, embedding: 64, spectral_norm: false, init: glorot}
discriminator: {architecture: transformer, width: 768, depth: 12, spectral_norm: false, init: glorot}
train:
  steps: 100000
  batch_size: 512
  bn_group: 1  # nothing is normalised over the batch, so passes may have any size
  ema_decay: 0.999
  ema_start: 0
optim: {g_lr: 2.0e-4, d_lr: 2.0e-4, betas: [0, 0.99], clip: 1}
loss:
  adversarial: relativistic
  r1: 0.1
  r2: 0.1
  penalty: difference
  penalty_sigma: 0.01
  penalty_at: original
  penalty_every: 1
  consistency: 0.1
  alignment: 1
augment:
  flip: true
  policy: [color, translation, cutout, mirror]
  part_probability: {color: 0.5, mirror: 0.4}
checkpoint: {every: 1000}
log: {every: 10}
