"""Nested tuples and named tuples whose leaves are tensors or hashable constants."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Return ``tree`` with ``function`` applied to each tensor.

    Examples:
        >>> map_tensors(torch.neg, (torch.tensor(1), ("label", None)))
        (tensor(-1), ('label', None))
    """
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, tuple):
        branches = [map_tensors(function, branch) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)
    return tree


def list_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors of ``tree`` in depth-first order.

    Examples:
        >>> list_tensors((torch.tensor(1), (None, torch.tensor(2))))
        [tensor(1), tensor(2)]
    """
    if isinstance(tree, tuple):
        return [tensor for branch in tree for tensor in list_tensors(branch)]
    return [tree] if isinstance(tree, Tensor) else []


def replace_tensors(tree: Any, tensors: Iterable[Tensor]) -> Any:
    """Return ``tree`` with its tensors replaced, in depth-first order, by ``tensors``.

    Examples:
        >>> replace_tensors((torch.tensor(1), None), [torch.tensor(5)])
        (tensor(5), None)
    """
    iterator = iter(tensors)
    return map_tensors(lambda _: next(iterator), tree)


def get_signature(tree: Any) -> Hashable:
    """Return a key that is equal for trees with the same structure, constants, shapes and dtypes.

    Examples:
        >>> get_signature((torch.ones(2), "label"))
        (((2,), torch.float32), 'label')
    """
    signature: Hashable = map_tensors(lambda tensor: (tuple(tensor.shape), tensor.dtype), tree)
    return signature
