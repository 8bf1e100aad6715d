extends: r3gan-imagenet32
data: {size: 64}
loss: {r1: 1, r2: 1}
augment: {probability: 0.4}
