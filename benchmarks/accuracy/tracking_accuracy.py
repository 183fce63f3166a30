"""Alternate `crosscam track` and a baseline on labeled scenes, and print accuracy and speed as a table.

DIRECTORY contains footage/<scene>/, the scorer (`score.py SCENE RESULTS`) and the baseline (`peer.py SCENE RESULTS`).
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any


def run_json_command(*command: object) -> Any:
    """Run `command`, and parse the last line of its output as JSON."""
    process = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(process.stdout.splitlines()[-1])


def compare_on_scene(directory: Path, scene_directory: Path, baseline_python: Path, round_count: int) -> list[object]:
    """Return the cells of the scene's table row."""
    id_mode = "global" if len(list(scene_directory.glob("*.mp4"))) > 1 else "camera"
    track_command = [Path(sys.executable).with_name("crosscam"), "track", scene_directory, "--ids", id_mode, "--json"]
    baseline_command = [baseline_python, directory / "peer.py", scene_directory]
    score_command = [sys.executable, directory / "score.py", scene_directory]
    frame_rates = []
    baseline_frame_rates = []
    with TemporaryDirectory() as output_directory, TemporaryDirectory() as baseline_directory:
        for _ in range(round_count):
            summary = run_json_command(*track_command, "--out", output_directory)
            frame_rates.append(summary["frames"] / summary["seconds"])
            baseline_frame_rates.append(run_json_command(*baseline_command, baseline_directory)["fps"])
        scores = run_json_command(*score_command, output_directory)
        baseline_scores = run_json_command(*score_command, baseline_directory)
    fps = median(frame_rates)
    baseline_fps = median(baseline_frame_rates)
    return [
        scene_directory.name,
        f"{scores['IDF1']} / {scores['HOTA']}",
        f"{baseline_scores['IDF1']} / {baseline_scores['HOTA']}",
        scores["recall"],
        f"{scores['ids']} / {scores['people']}",
        f"{fps:.0f}",
        f"{baseline_fps:.0f}",
        f"{fps / baseline_fps:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("baseline_python", type=Path, help="the interpreter of the baseline's environment")
    parser.add_argument("scenes", nargs="*", help="all by default")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    print("| Scene | IDF1 / HOTA | Baseline | Recall | Ids / people | Frames per second | Baseline | Ratio |")
    print("|---" * 8 + "|")
    for scene_directory in sorted((options.directory / "footage").iterdir()):
        if not options.scenes or scene_directory.name in options.scenes:
            cells = compare_on_scene(options.directory, scene_directory, options.baseline_python, options.rounds)
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
