generator: {architecture: r3gan2, width: 512, depth: 4, group_width: 32, z_dim: 64, embedding: 64}
discriminator: {architecture: r3gan2, width: 512, depth: 4, group_width: 32}
train: {steps: 488282, batch_size: 512, bn_group: 1}
optim: {g_lr: 2.0e-3, d_lr: 2.0e-3, betas: [0, 0.99]}
loss: {adversarial: relativistic, r1: 0.01, penalty_every: 1}
augment: {flip: true}
