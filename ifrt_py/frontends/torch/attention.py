"""Corrects the export of attention for a query that may see no key, as in padding on the left."""

from typing import Any

import torch


class ZeroWhereAllMasked(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """PyTorch gives zeros there, and its exporter the mean of the values that the mask hides."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.nn.functional.scaled_dot_product_attention:
            mask = args[3] if len(args) > 3 else (kwargs or {}).get("attn_mask")
            if mask is not None and mask.dtype == torch.bool:
                # A sum, as `any` becomes a maximum, which hides that padding adds nothing.
                return result * (mask.sum(-1, keepdim=True) > 0)
        return result
