# biggan-cifar10 for one CPU core: an eighth of the width, and a twentieth of 20,000 steps and of the average's span.
extends: biggan-cifar10
generator: {width: 8}
discriminator: {width: 8}
train: {steps: 1000, ema_start: 50, ema_decay: 0.998}
eval: {count: 1000, real_count: 2000, precision: bf16}
