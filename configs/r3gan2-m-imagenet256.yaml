extends: r3gan2-imagenet256
generator: {width: 1024}
discriminator: {width: 1024}
loss: {r1: 1}
burn_in: {rate: 0.25, steepness: 8}
