# A projection GAN for 32-pixel photographs, tuned for time to FID at an eighth of this width. See docs/speed.md.
generator: {width: 64, multipliers: [8, 8, 4, 2], split_z: true, embedding: 32, init: normal}
discriminator: {width: 64, multipliers: [2, 4, 8, 8], pool_to_4: true, init: normal}
train: {steps: 100000, batch_size: 32, d_steps: 2, fake_conditions: copied, ema_decay: 0.9999, ema_start: 0, ema_ramp: 0.05}
optim: {g_lr: 4.0e-4, d_lr: 8.0e-4, betas: [0, 0.999]}
augment: {policy: [translation, cutout], adaptive: true}
