# The run chooses all else from the data, the devices and the time. See docs/auto.md.
train: {minutes: 10}
