"""What the state of an accelerator allows."""

import torch


def may_read_values() -> bool:
    """False while a CUDA graph is captured, when nothing may wait for the device."""
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
