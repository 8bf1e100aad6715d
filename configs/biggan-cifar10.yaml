# Brock's CIFAR recipe, from ajbrock/BigGAN-PyTorch: 500 epochs of 250 steps.
generator: {width: 64, embedding: 0, init: normal}
discriminator: {width: 64, init: normal}
train: {steps: 125000, batch_size: 50, d_steps: 4, ema_decay: 0.9999, ema_start: 1000}
optim: {g_lr: 2.0e-4, d_lr: 2.0e-4, betas: [0, 0.999]}
