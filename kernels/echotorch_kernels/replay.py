"""A state in fixed device buffers, which steps advance one frame at a time through the runner."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from echotorch_kernels.compilation import is_active
from echotorch_kernels.runner import Runner, uses_graphs
from echotorch_kernels.trees import list_tensors, map_tensors, replace_tensors

State = TypeVar("State", bound=tuple[Any, ...])
Step = Callable[[State, Tensor, Tensor], tuple[Any, Any]]


def _copy_into(buffers: Any, update: Any) -> None:
    """Write the tensors of ``update`` into ``buffers``, skipping the fields that are ``None``."""
    pairs = [(old, new) for old, new in zip(buffers, update, strict=True) if new is not None]
    targets, sources = (list_tensors(side) for side in zip(*pairs, strict=True))
    torch._foreach_copy_(targets, sources)


class Recurrence(Generic[State]):
    """Holds a state between frames. Only the frame is uploaded, and only a step's result is downloaded.

    Args:
        begin: returns the state, a named tuple of tensors or of such tuples, for a first frame.
        steps: functions of (state, frame, number) that read nothing back, and return the next state and a
            result. ``None`` keeps a field of the state. No field may be returned in another's position.
        frame: an example of the frames to come.
        device: where the state lives.
        number_shape: of the float32 tensor that each step takes.

    Examples:
        >>> def add(state, frame, number):
        ...     return (total := state[0] + number * frame,), total
        >>> recurrence = Recurrence(lambda frame: (frame,), [add], torch.ones(1), torch.device("cpu"))
        >>> [recurrence.advance(add, 2).item() for _ in range(2)]
        [3.0, 5.0]
    """

    def __init__(
        self,
        begin: Callable[[Tensor], State],
        steps: Sequence[Step[State]],
        frame: Tensor,
        device: torch.device,
        number_shape: tuple[int, ...] = (),
    ) -> None:
        self._runner, self._device = Runner(), device
        self._frame = buffer = frame.to(device, copy=True, memory_format=torch.contiguous_format)
        state = map_tensors(lambda tensor: tensor.clone(memory_format=torch.contiguous_format), begin(buffer))
        templates: dict[Step[State], Any] = {}  # each step's first result, for its structure and shapes

        def run_step(step: Step[State], number: Tensor) -> Tensor | None:
            update, result = step(state, buffer, number)
            templates.setdefault(step, result)
            tensors = list_tensors(result)
            flat = [tensor.flatten().float() if len(tensors) > 1 else tensor.flatten() for tensor in tensors]
            packed = torch.cat(flat) if flat else None
            _copy_into(state, update)
            return packed

        # These closures do not refer to `self`, so the graphs are freed with it and not by a collection.
        self._templates, self._run_step = templates, run_step
        self._reset_state = lambda: _copy_into(state, begin(buffer))
        # The first call of a step compiles it and the second captures it, so no later frame waits for that.
        for _ in range(2 if uses_graphs(device) else int(is_active())):
            for step in steps:
                self.advance(step, torch.ones(number_shape).tolist())
            self.restart()

    def load(self, frame: Tensor) -> None:
        """Copy the frame that the next steps see."""
        self._frame.copy_(frame)

    def restart(self) -> None:
        """Initialise the state from the loaded frame."""
        self._runner.run(self._reset_state, self._device)

    def advance(self, step: Step[State], number: float | Sequence[float]) -> Any:
        """Run a step and return its result on the CPU. A step that has no result is not waited for.

        A result of several tensors is downloaded in one copy, and so as float32.
        """
        values = torch.tensor(number, dtype=torch.float32)
        if (packed := self._runner.run(self._run_step, self._device, step, values)) is None:
            return None
        template = self._templates[step]
        shapes = [tensor.shape for tensor in list_tensors(template)]
        parts = packed.cpu().split_with_sizes([shape.numel() for shape in shapes])
        return replace_tensors(template, map(Tensor.view, parts, shapes))
