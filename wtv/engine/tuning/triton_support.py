"""Whether Triton can run on this machine. Importing this module does not import Triton."""

from functools import cache

import torch

from wtv.engine.tuning.fallback import reason

# For every launch. Triton 3.9 warns unless it is told, and 3.10 stops fusing products and sums.
LAUNCH = {"enable_fp_fusion": True}


@cache
def unavailable(device: torch.device) -> str | None:
    """Why Triton's kernels cannot run on the device, or None if they can."""
    try:
        import triton

        if device.type == "cuda":  # starting the driver builds a small library in C
            triton.runtime.driver.active.get_current_device()
    except Exception as error:
        return f"Triton, which needs a C compiler and Python's headers, fails ({reason(error)})"
    return None
