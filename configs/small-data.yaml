# For a few thousand images of any size: a narrow BigGAN with DiffAugment and LeCam, which keep D from memorising them.
generator: {width: 32, split_z: true, embedding: 128}
discriminator: {width: 32}
train: {steps: 60000, batch_size: 64, d_steps: 2, ema_decay: 0.9995, ema_start: 0, ema_ramp: 0.05}
optim: {g_lr: 2.0e-4, d_lr: 4.0e-4, betas: [0, 0.99]}
loss: {lecam: 0.3}
augment: {policy: [color, translation, cutout]}
