"""Print the entries of dmgbench/models/measured_errors.toml for the selected models.

python -m benchmarks.accuracy.measured_errors IDA UNSEEN [--model slim]...
"""

import argparse
from pathlib import Path

import dmgbench
from dmgbench.core.damage_classes import Damage

EVENT_TITLES = {"hurricane-ida": "Hurricane Ida", "joplin-tornado": "the Joplin tornado"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs=len(EVENT_TITLES))
    parser.add_argument("--model", action="append", dest="models")
    arguments = parser.parse_args()
    for model_name in arguments.models or ["slim", "fast", "siamese-unet"]:
        model = dmgbench.load_model(model_name, precision="fp32")
        print(f"\n[{model.card.weights_sha256}] # {model_name}")
        for data_directory, (event, event_title) in zip(arguments.data, EVENT_TITLES.items(), strict=True):
            [model_scores] = dmgbench.evaluate(model, data_directory, events=[event]).results
            building_counts = model_scores.building_counts[event]
            print(
                f'"{event_title}" = {{ predicted_count = {sum(building_counts.predicted[Damage.MINOR_DAMAGE :])}, '
                f"true_count = {sum(building_counts.true[Damage.MINOR_DAMAGE :])}, "
                f"damaged_f1 = {model_scores.overall.damaged_f1:.2f} }}"
            )


if __name__ == "__main__":
    main()
