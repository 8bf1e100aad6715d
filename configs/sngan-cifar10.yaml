# Miyato and Koyama's CIFAR recipe, from pfnet-research/sngan_projection.
generator: {width: 64, embedding: 0, spectral_norm: false, init: glorot, bn_eps: 2.0e-5}
discriminator: {width: 32, wide: false, head_bias: false, init: glorot}
train: {steps: 50000, batch_size: 64, g_batch_multiple: 2, d_steps: 5, ema_decay: 0}
optim: {g_lr: 2.0e-4, d_lr: 2.0e-4, betas: [0, 0.9], schedule: linear}
augment: {dequantise: true}
