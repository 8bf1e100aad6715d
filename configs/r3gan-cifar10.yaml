# From "The GAN is dead; long live the GAN!" (Huang et al., 2024): 250 million images.
generator: {architecture: r3gan, width: 768, z_dim: 64, embedding: 64}
discriminator: {architecture: r3gan, width: 768}
train: {steps: 488282, batch_size: 512, bn_group: 1}
optim: {g_lr: 5.0e-5, d_lr: 5.0e-5, betas: [0, 0.99]}
loss: {adversarial: relativistic, r1: 0.005, r2: 0.005, penalty_every: 1}
augment: {flip: true}
