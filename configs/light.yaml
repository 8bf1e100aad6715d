# Learns a folder of photographs in minutes, with heads on a frozen MobileNet. `auto` fits it to the data and the time.
generator: {architecture: light, width: 32, z_dim: 64, embedding: 32, spectral_norm: false}
discriminator: {architecture: light, width: 32, backbone: timm/mobilenetv3_small_100.lamb_in1k}
train: {steps: 10000, batch_size: 8, fake_conditions: copied, reuse_fakes: true, ema_widths: [0.1, 0.05]}
optim: {g_lr: 1.5e-3, d_lr: 2.0e-3, betas: [0, 0.99], schedule: linear, decay_start: 5000}
loss: {sketch: 10}
augment: {policy: [translation]}
