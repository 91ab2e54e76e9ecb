"""Render the plot of accuracy against speed from result files. The scores come from the first eval file.

python -m benchmarks.figures.accuracy_speed_plot EVAL.json SPEED.json...
"""

import argparse
import sys
from pathlib import Path

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import write_bytes
from dmgbench.report.benchmark.leaderboard import build_leaderboards, group_scores_by_tiles, group_timings_by_device
from dmgbench.report.benchmark.plots import render_tradeoff_svg
from dmgbench.report.benchmark.tradeoff import build_tradeoff_plot
from dmgbench.workflows.report.write import read_result_files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument(
        "-o",
        "--out",
        dest="output_path",
        type=Path,
        default=Path(__file__).parents[2] / "docs/images/accuracy-speed.svg",
    )
    arguments = parser.parse_args()
    sources = read_result_files(arguments.results)
    for leaderboard in build_leaderboards(group_scores_by_tiles(sources), group_timings_by_device(sources)):
        if leaderboard.timing_group:
            plot = build_tradeoff_plot(leaderboard.tile_set, leaderboard.timing_group, include_published=True)
            write_bytes(arguments.output_path, render_tradeoff_svg(plot).encode())
            print(f"Wrote {arguments.output_path}. {plot.caption}")
            return
    sys.exit("No model has both an eval result and a speed result in these files.")


if __name__ == "__main__":
    try:
        main()
    except DmgbenchError as error:
        sys.exit(str(error))
