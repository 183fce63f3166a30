"""Write a training run's loss and validation metrics to files, and plot them."""

import json
import logging
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

log = logging.getLogger(__name__)


class MetricsLogger:
    """Appends to loss.csv and checks.jsonl. A resumed run repeats steps; the last line for a step is plotted."""

    def __init__(self, output_directory: Path) -> None:
        self._loss_path = output_directory / "loss.csv"
        self._validation_path = output_directory / "checks.jsonl"
        self._plot_path = output_directory / "curves.png"

    def log_loss(self, step: int, loss: float) -> None:
        with self._loss_path.open("a") as file:
            print(f"{step},{loss:.4f}", file=file)

    def log_validation(self, step: int, metrics: dict[str, float]) -> None:
        """Record `metrics`, in percent, and redraw curves.png."""
        log.info("Step %d: %s", step, json.dumps(metrics))
        with self._validation_path.open("a") as file:
            print(json.dumps({"step": step} | metrics), file=file)
        self._plot_curves()

    def _plot_curves(self) -> None:
        loss_by_step = dict(np.loadtxt(self._loss_path, delimiter=",", ndmin=2).tolist())
        metrics_by_step = {}
        for line in self._validation_path.read_text().splitlines():
            metrics = json.loads(line)
            step = metrics.pop("step")
            metrics_by_step[step] = metrics

        figure = Figure((10, 4), layout="constrained")
        loss_axes, validation_axes = figure.subplots(1, 2)
        loss_steps = sorted(loss_by_step)
        loss_axes.plot(loss_steps, [loss_by_step[step] for step in loss_steps])
        latest_metrics = metrics_by_step[max(metrics_by_step)]
        for name in latest_metrics:
            steps = sorted(step for step in metrics_by_step if name in metrics_by_step[step])
            validation_axes.plot(steps, [metrics_by_step[step][name] for step in steps], "o-", label=name)
            validation_axes.legend()
        loss_axes.set(xlabel="step", title="Loss")
        validation_axes.set(xlabel="step", title="Validation (%)")
        figure.savefig(self._plot_path)
