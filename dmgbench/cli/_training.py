"""Options that `train`, `study` and `adapt` share."""

from typing import Any

import click

from dmgbench.cli import _options

POSITIVE_INTEGER = click.IntRange(min=1)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an existing run instead of resuming it.")
training_options = _options.combine_options(
    click.option("--model", metavar="M", help="A built-in network, or package.module:Net.  [default: fast]"),
    click.option("--steps", type=POSITIVE_INTEGER, metavar="N", help="Steps per stage.  [default: 1400]"),
    click.option(
        "--batch-size", type=POSITIVE_INTEGER, metavar="N", help="Crops per step.  [default: 32 on a GPU, 4 on a CPU]"
    ),
    click.option("--crop", type=int, metavar="PX", help="Crop size.  [default: 256; 512 for fast on a GPU]"),
    click.option("--rate", type=float, help="Peak learning rate.  [default: by model and batch size]"),
    click.option("--seed", type=int, metavar="N", help="Seed for initialisation and crop sampling.  [default: 0]"),
    click.option(
        "--backbone", metavar="NAME", help="A timm model to use as fast's backbone.  [default: resnet18.a1_in1k]"
    ),
    _options.advanced_option(
        "--pretrained/--no-pretrained",
        default=None,
        help="Initialise fast's backbone with ImageNet weights.  [default: yes, except for synthetic data]",
    ),
    click.option(
        "--augmentation",
        type=click.Choice(["robust", "basic"], case_sensitive=False),
        help="Degradations and synthetic roof damage, or only mild color jitter.  [default: robust]",
    ),
    _options.advanced_option(
        "--optimizer",
        type=click.Choice(["adamw", "muon"], case_sensitive=False),
        help="With muon, --rate is relative to each weight's norm.  [default: adamw; muon to fine-tune slim]",
    ),
    _options.advanced_option(
        "--cache", type=_options.PATH_TYPE, metavar="DIR", help="Cache decoded tiles here, for reuse by later runs."
    ),
    _options.device_option,
    _options.advanced_option(
        "--precision",
        type=click.Choice(["auto", "fp32", "fp16", "bf16"], case_sensitive=False),
        help="Data type for mixed-precision training.  [default: auto]",
    ),
    overwrite_option,
)


def drop_unset_options(option_values: dict[str, Any]) -> dict[str, Any]:
    """Remove the options that the user did not specify, so that the workflow's defaults apply.

    Args:
        option_values: Option values by name.

    Returns:
        The options whose value is not None.
    """
    return {name: value for name, value in option_values.items() if value is not None}
