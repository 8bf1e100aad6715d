# Brock's ImageNet recipe, from ajbrock/BigGAN-PyTorch.
data: {size: 128}
generator: {width: 96, z_dim: 120, split_z: true, embedding: 128, attention: [64], spectral_eps: 1.0e-6}
discriminator: {width: 96, attention: [64], spectral_eps: 1.0e-6}
train:
  steps: 150000
  batch_size: 2048
  bn_group: 32  # his passes of 256 are spread over eight GPUs, which share no statistics
  ema_decay: 0.9999
  ema_start: 20000
optim: {g_lr: 1.0e-4, d_lr: 4.0e-4, betas: [0, 0.999], eps: 1.0e-6}
checkpoint: {every: 1000}
log: {every: 10}
