"""Training the beat estimator on simulated curves: ``python -m echotorch.training.beats OUTPUT``."""

import argparse
import logging
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from echotorch.io.atomic import write_atomically
from echotorch.segmentation.beats import BeatCues, BeatEstimator, compute_stretch_bounds
from echotorch.training.volume_curves import Clip, generate_clips

logger = logging.getLogger(__name__)

STEP_COUNT = 12_000
_BATCH_FRAMES = 2048
_PEAK_RATES = 0.015, 0.0045  # of Muon and of Adam
_WEIGHT_DECAY, _WARM_UP_STEPS = 0.02, 50
_CHECKPOINT_INTERVAL = 500  # steps


def make_batch(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return clips joined end to end, as the fields of `Clip` (8, 1, T), and their stretch ids (1, T)."""
    clips, frame_count = [], 0
    for clip in generate_clips(rng):
        clips.append(np.array(clip, np.float32))
        frame_count += len(clip.sizes)
        if frame_count >= _BATCH_FRAMES:
            break
    stretches = np.repeat(np.arange(len(clips)), [clip.shape[1] for clip in clips])
    return torch.from_numpy(np.concatenate(clips, 1))[:, None], torch.from_numpy(stretches)[None]


def compute_losses(estimator: BeatEstimator, fields: Tensor, stretches: Tensor) -> Tensor:
    """Return the cross-entropies (3,) of the estimator's three logits on a batch from `make_batch`."""
    inputs, bounds = dict(zip(Clip._fields, fields, strict=True)), compute_stretch_bounds(stretches)
    # One row holds clips of many heart rates. The estimator multiplies rate by time, so a row's single rate
    # cannot describe them: pass each frame as a row of its own, with the bounds of the joined clips.
    columns = {name: values.T for name, values in inputs.items()}
    cues = BeatCues(columns["times"], columns["r_waves"], inputs["heart_rate"][0])
    logits = estimator.compute_logits(columns["sizes"], columns["atrial_sizes"], bounds, cues)
    targets = torch.cat([columns["state"], columns["location"], columns["validity"]], 1)
    losses = binary_cross_entropy_with_logits(logits, targets.nan_to_num(), reduction="none")
    # Validity is read only at the frames that are selected as turning points.
    selected = logits[:, 1].detach().sigmoid() + columns["location"][:, 0].nan_to_num(0.05)
    weights = torch.stack([torch.full_like(selected, 0.5), torch.ones_like(selected), 2 * selected + 0.02], 1)
    return (losses * weights * targets.isfinite()).mean(0)


def train_beat_estimator(
    output_path: Path, step_count: int = STEP_COUNT, seed: int = 0, initial_path: Path | None = None
) -> BeatEstimator:
    """Train an estimator on the CPU, and write its weights to ``output_path`` at intervals and at the end.

    Args:
        initial_path: weights to continue from, in place of random ones.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        estimator = BeatEstimator()
    if initial_path is not None:
        estimator.load_state_dict(load_file(initial_path))
    weights = list(estimator.parameters())
    matrices = [weight for weight in weights if weight.ndim == 2 and min(weight.shape) > 3]
    others = [weight for weight in weights if weight.ndim == 1 or min(weight.shape) <= 3]
    optimisers = [
        torch.optim.Muon(matrices, weight_decay=_WEIGHT_DECAY, momentum=0.9),
        torch.optim.Adam(others, betas=(0.9, 0.99)),
    ]
    rng, history = np.random.default_rng(seed), []
    for step in range(1, step_count + 1):
        estimator.zero_grad()
        losses = compute_losses(estimator, *make_batch(rng))
        losses.sum().backward()
        rate_factor = min(step / _WARM_UP_STEPS, 1, (step_count + 1 - step) / (0.8 * step_count))
        for optimiser, peak_rate in zip(optimisers, _PEAK_RATES, strict=True):
            optimiser.param_groups[0]["lr"] = peak_rate * rate_factor
            optimiser.step()
        history.append(losses.detach())
        if step % _CHECKPOINT_INTERVAL == 0 or step == step_count:
            logger.info("step %d: losses %s", step, torch.stack(history).mean(0).numpy().round(4))
            history.clear()
            with write_atomically(output_path) as temporary_path:
                save_file(estimator.state_dict(), temporary_path)
    return estimator.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--steps", type=int, default=STEP_COUNT)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--initial", type=Path, help="weights to continue from")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    train_beat_estimator(arguments.output_path, arguments.steps, arguments.seed, arguments.initial)


if __name__ == "__main__":
    main()
