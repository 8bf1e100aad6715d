# cifar10-fast for one CPU core, at an eighth of the width.
extends: cifar10-fast
generator: {width: 8}
discriminator: {width: 8}
train: {steps: 1000}
eval: {every: 250, count: 1000, real_count: 2000, precision: bf16}
