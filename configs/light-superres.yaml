# Learns to enlarge photographs four times in minutes. See docs/auto.md.
generator: {architecture: light_superres, width: 32, depth: 4, z_dim: 8, spectral_norm: false}
discriminator: {architecture: light, width: 16, backbone: timm/mobilenetv3_small_100.lamb_in1k}
train: {steps: 10000, batch_size: 8, fake_conditions: copied, reuse_fakes: true, ema_widths: [0.1, 0.05]}
optim: {g_lr: 1.5e-3, d_lr: 1.0e-3, betas: [0.7, 0.99], schedule: linear, decay_start: 5000}
loss: {reconstruction: 60}
augment: {policy: [translation]}
