"""Page-locking the decoders' shared memory, so that a GPU reads frames from it by DMA."""

import logging
import weakref
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

from echotorch.batch.shared_frames import SharedFrameBuffer

logger = logging.getLogger(__name__)
_REGISTER_PORTABLE = 1  # cudaHostRegisterPortable


def _unpin_memory(data: NDArray[np.uint8]) -> None:
    torch.cuda.cudart().cudaHostUnregister(data.ctypes.data)


def pin_buffer(buffer: SharedFrameBuffer, device: torch.device) -> bool:
    """Register ``buffer`` with CUDA for its lifetime, so that every tensor in it is pinned.

    Returns:
        False if the driver refuses. The buffer is then still usable, as pageable memory.
    """
    data = buffer.data
    with torch.cuda.device(device):  # otherwise the call creates a context on GPU 0
        status = int(torch.cuda.cudart().cudaHostRegister(data.ctypes.data, data.nbytes, _REGISTER_PORTABLE))
        if status != 0:
            # CUDA reports the failure once more, at this thread's next kernel launch.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
            logger.warning("CUDA error %d in pinning %d bytes: uploads will be slower", status, data.nbytes)
            return False
    # The finalizer holds ``data``, so the range is unregistered before it is unmapped.
    weakref.finalize(buffer, _unpin_memory, data).atexit = False
    return True
