"""Where this process stands among those of a run. It can be asked before torch is imported."""

import os
import sys


def is_one_of_many() -> bool:
    """Whether torchrun, or a launcher like it, started this process among others."""
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_first_process(distributed: bool) -> bool:
    """Whether this is rank 0, even before the process group exists."""
    if not distributed:
        return True
    dist = sys.modules.get("torch.distributed")
    return (dist.get_rank() if dist and dist.is_initialized() else int(os.environ.get("RANK", 0))) == 0
