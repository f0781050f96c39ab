"""The seeded, resumable loop that trains a network."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from echotorch.core.errors import ModelError
from echotorch.core.progress import Progress
from echotorch.features.network import UNet
from echotorch.io.atomic import write_atomically
from echotorch.training.augmentation import RandomSampler

BATCH_SIZE = 32
_CHECKPOINT_INTERVAL = 200
_REPORTS_PER_RUN = 12
_MAX_SCORED_IMAGES = 256


class TrainingTask(Protocol):
    """Training images and their loss. ``decay`` is the hidden weights' decay per unit of learning rate."""

    name: str
    decay: float
    measure: str  # the name of what `score` returns

    def __len__(self) -> int: ...

    def loss(self, network: UNet, indices: Tensor, sampler: RandomSampler) -> Tensor:
        """Return the scalar loss of ``network`` on the images ``indices`` (B,)."""

    def score(self, network: UNet, indices: Tensor, sampler: RandomSampler) -> Tensor:
        """Return the value of `measure` for the scored images among ``indices`` (B,)."""


def forward(network: UNet, images: Tensor, dropout: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    """Return the outputs of ``network`` in float32, computed in bfloat16 where the device supports it."""
    if images.is_cuda:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = images.is_cpu and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    with torch.autocast(images.device.type, torch.bfloat16, enabled=native):
        maps, classes = network(images, dropout)
    return maps.float(), classes.float()


def _orthogonalise_update(update: Tensor) -> Tensor:
    """Bring the singular values of ``update`` near 1 by Newton-Schulz steps (Muon; Jordan, 2024).

    ``torch.optim.Muon`` takes no convolution weights and works in bfloat16, which most CPUs emulate.
    """
    x: Tensor = update.flatten(1) / (update.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.view(update.shape)


def _update_weight(
    weight: Tensor, moments: Tensor, hidden: bool, learning_rate: float, decay: float, step: int
) -> None:
    """Update ``weight`` in place from its gradient: by Muon for a hidden convolution, else by Adam.

    Args:
        weight: a parameter with a gradient.
        moments: its running first and second moments, (2, *weight.shape).
        hidden: whether to use Muon.
        learning_rate: for this step.
        decay: the weight decay of a hidden convolution, per unit of learning rate.
        step: the zero-based step index, for Adam's bias correction.
    """
    gradient, (mean, square) = weight.grad, moments
    assert gradient is not None
    mean.lerp_(gradient, 0.1)
    if hidden:
        weight.mul_(1 - decay * learning_rate).sub_(
            _orthogonalise_update(gradient.lerp(mean, 0.9)), alpha=learning_rate
        )
    else:
        square.lerp_(gradient.square(), 0.01)
        weight.addcdiv_(mean, (square / (1 - 0.99 ** (step + 1))).sqrt() + 1e-8, value=-0.3 * learning_rate)


@torch.no_grad()
def _score_held_out(network: UNet, task: TrainingTask, device: torch.device) -> float:
    """Return the mean score on a fixed, seeded sample of the task's images."""
    generator, frozen = torch.Generator(device).manual_seed(0), network.copy_for_inference()
    indices = torch.linspace(0, len(task) - 1, min(len(task), _MAX_SCORED_IMAGES), device=device).long()
    scores = [
        task.score(frozen, batch_indices, RandomSampler(len(batch_indices), generator))
        for batch_indices in indices.split(BATCH_SIZE)
    ]
    return float(torch.cat(scores).mean())


def train_network(
    network: UNet,
    task: TrainingTask,
    steps: int,
    learning_rate: float,
    seed: int,
    checkpoint: Path | None,
    progress: Progress,
    report: Callable[[str], None],
    held_out: TrainingTask | None = None,
    tuning: bool = False,
) -> None:
    """Train ``network`` in place, resuming from ``checkpoint`` if it exists.

    Each step has its own seed, so a resumed run ends with the same weights as an uninterrupted one.

    Args:
        task: provides the batches and the loss.
        steps: the total number of optimiser steps.
        learning_rate: the peak of the schedule.
        seed: the random seed.
        checkpoint: a file that is rewritten periodically.
        progress: wraps the iteration over steps.
        report: is called periodically with a line that has the loss and the score on ``held_out``.
        held_out: the task to score.
        tuning: freeze the batch normalisation statistics, which a few patients would skew, and so disable
            weight decay.
    """
    weights = dict(network.named_parameters())
    device = network.classes.weight.device
    moments = {name: torch.zeros(2, *weight.shape, device=device) for name, weight in weights.items()}
    done = torch.zeros((), dtype=torch.long)
    state = (
        network.state_dict() | {f"moments.{name}": value for name, value in moments.items()} | {"done": done}
    )
    if checkpoint is not None and checkpoint.exists():
        for name, value in load_file(checkpoint).items():
            state[name].copy_(value)
    network.train(not tuning)
    losses = []
    for step in progress(range(int(done), steps), f"Training the {task.name} network"):
        generator = torch.Generator(device).manual_seed(seed * 1_000_003 + step)
        indices = torch.randint(len(task), (BATCH_SIZE,), generator=generator, device=device)
        network.zero_grad()
        (loss := task.loss(network, indices, RandomSampler(BATCH_SIZE, generator))).backward()
        losses.append(loss.detach())
        schedule = min((step + 1) / min(100, steps / 10), 1, (steps - step) / (0.8 * steps))
        with torch.no_grad():
            for name, weight in weights.items():
                hidden = name.startswith(("down", "up")) and weight.ndim == 4
                _update_weight(
                    weight, moments[name], hidden, learning_rate * schedule, 0 if tuning else task.decay, step
                )
        if done.add_(1) % _CHECKPOINT_INTERVAL == 0 or done == steps:
            if not all(weight.isfinite().all() for weight in weights.values()):
                raise ModelError(f"training diverged by step {step + 1}; try another seed")
            if checkpoint is not None:
                with write_atomically(checkpoint) as temporary:
                    save_file({name: value.contiguous() for name, value in state.items()}, temporary)
        if (step + 1) % max(steps // _REPORTS_PER_RUN, 25) == 0 or step + 1 == steps:
            line = f"{task.name.capitalize()} network, step {step + 1}: loss {torch.stack(losses).mean():.4f}"
            if held_out is not None:
                line += f", held-out {task.measure} {_score_held_out(network, held_out, device):.3f}"
            report(line)
            losses.clear()
    network.eval()
