"""What the tests of `from_torch` share."""

import numpy as np


def module_of(forward, **parts):
    import torch

    made = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(made, name, part)
    return made.eval()


def assert_close(got, expected):
    np.testing.assert_allclose(np.asarray(got), expected.detach().numpy(), 1e-5, 1e-5, strict=True)
