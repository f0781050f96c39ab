"""The operations and bytes of one eager call."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def count_stored_bytes(*values: Any) -> int:
    """Return the bytes of the tensors nested in ``values``, counting an expanded axis once."""
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return sum(each[tuple(slice(None if step else 1) for step in each.stride())].nbytes for each in tensors)


class _TrafficCounter(TorchDispatchMode):
    def __init__(self, device_type: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device_type, self.totals = device_type, Counter(operations=0, bytes=0)

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = operation(*args, **(kwargs or {}))
        name = operation.overloadpacket.__name__
        outputs = filter(torch.is_tensor, tree_leaves(result))
        is_on_device = any(output.device.type == self.device_type for output in outputs)
        if is_on_device and not (operation.is_view or "empty" in name or name == "_unsafe_view"):
            is_first_unread = name == "copy_" or name.startswith("new_") or name.endswith("_like")
            self.totals.update(operations=1, bytes=count_stored_bytes(args[is_first_unread:], result))
        return result


def count_traffic(function: Callable[[], object], device_type: str) -> Counter[str]:
    """Return the ``operations`` that ``function`` runs on ``device_type``, and the ``bytes`` they move."""
    counter = _TrafficCounter(device_type)
    with torch.no_grad(), counter:
        function()
    return counter.totals
