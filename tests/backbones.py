"""A timm network with random weights, in a folder laid out as on the Hub."""

import json

import torch
from safetensors.torch import save_file


def write_backbone(folder, architecture="test_efficientnet"):
    import timm

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = timm.create_model(architecture)
        for _ in range(30):  # for batch norms that matter
            network(torch.randn(4, 3, 32, 32))
    folder.mkdir(parents=True)
    save_file(network.state_dict(), folder / "model.safetensors")
    facts = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    (folder / "config.json").write_text(json.dumps({"architecture": architecture, "pretrained_cfg": facts}))
    return folder
