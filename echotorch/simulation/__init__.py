"""Seeded echo loops with known contours, motion and volumes."""

from echotorch.simulation.dataset import write_dataset
from echotorch.simulation.loop import Simulation, simulate
from echotorch.simulation.patient import Lesion

__all__ = ["Lesion", "Simulation", "simulate", "write_dataset"]
