"""clean-fid's resizer and its PyTorch network, with our weights. Its TorchScript file is never fetched or run."""

import warnings
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from distgan.core.errors import UserError, first_line
from distgan.runtime.precision import plain_float32


class CleanFidExtractor:
    def __init__(self, state: dict[str, Tensor], protocol: str, device: torch.device) -> None:
        if protocol not in ("clean", "legacy_pytorch"):
            raise UserError(
                f"The protocol {protocol} cannot be cross-checked: clean-fid has TensorFlow's resize only inside a "
                "TorchScript file, which distgan does not run. Use clean or legacy_pytorch, or leave --cross-check out."
            )
        self.is_clean, self.device, self.widths = protocol == "clean", device, {"clean_fid": 2048}
        state = {"fc.weight": torch.zeros(1008, 2048), "fc.bias": torch.zeros(1008)} | state
        try:
            # Its resizer turns off all warnings, and its network would download weights.
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                from cleanfid import inception_pytorch, resize

                self.resize = resize.build_resizer(protocol)
                with patch.object(inception_pytorch, "load_state_dict_from_url", return_value=state):
                    network = inception_pytorch.InceptionV3(resize_input=False, normalize_input=not self.is_clean)
        except (ImportError, RuntimeError) as error:
            raise UserError(
                f"clean-fid cannot run here ({first_line(error)}). Install the torchvision that fits this torch."
            ) from None
        self.network = network.to(device).eval()

    def prepare(self, images: Tensor) -> Tensor:
        colour = images.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).cpu().numpy()
        resized = torch.from_numpy(np.stack([self.resize(image) for image in colour])).permute(0, 3, 1, 2)
        return ((resized - 128) / 128 if self.is_clean else resized / 255).to(self.device)

    def __call__(self, prepared: Tensor) -> dict[str, Tensor]:
        with plain_float32(self.device):  # whatever --precision says
            return {"clean_fid": self.network(prepared)[0].flatten(1)}
