# For a few thousand images packed with --latents: a narrow BigGAN that learns in minutes on a CPU.
data: {latents: true}
generator: {width: 32, multipliers: [4, 2, 1], z_dim: 96, split_z: true, embedding: 32, spectral_norm: false}
discriminator: {width: 32, multipliers: [1, 2, 4]}
train: {steps: 5500, batch_size: 32, fake_conditions: copied}
optim: {g_lr: 1.0e-3, d_lr: 2.0e-3, betas: [0, 0.99], schedule: cosine}
augment: {policy: [translation, cutout], adaptive: true, ramp_images: 50000}
