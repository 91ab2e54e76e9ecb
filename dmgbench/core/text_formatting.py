"""Formatting of counts and lists for messages and reports."""

import re
from collections.abc import Iterable, Sequence


def format_noun_count(item_count: int, noun: str) -> str:
    """Format a count with a singular or plural noun.

    Args:
        item_count: Number that precedes `noun` and selects its singular or plural form.
        noun: A singular noun whose plural ends in an added "s".

    Returns:
        A string such as "1 tile" or "1,200 tiles".
    """
    return f"{item_count:,} {noun}{'s' * (item_count != 1)}"


def format_list(words: Iterable[str]) -> str:
    """Join words with commas and a final "and".

    Args:
        words: At least one word.

    Returns:
        A string such as "a, b and c".
    """
    *leading_words, last_word = words
    return f"{', '.join(leading_words)} and {last_word}" if leading_words else last_word


def format_truncated_list(items: Sequence[str], max_count: int) -> str:
    """Join the first items of a list with commas, and count the remainder.

    Args:
        items: Strings in display order.
        max_count: The maximum number of items to show.

    Returns:
        A string such as "a, b and 3 more".
    """
    return ", ".join(items[:max_count]) + (f" and {len(items) - max_count:,} more" if len(items) > max_count else "")


def convert_to_file_name(name: str) -> str:
    """Convert the name of a model or dataset to a file name that is valid on every operating system.

    Args:
        name: Model or dataset name, which may contain path separators.

    Returns:
        `name` with a hyphen for each run of special characters, such as "models-Net" for "models:Net".
    """
    return re.sub(r"[^\w.-]+", "-", name).strip("-.") or "unnamed"


def select_applicable_notes(notes: Iterable[tuple[str, object]]) -> list[str]:
    """Filter notes by their conditions.

    Args:
        notes: `(note, condition)` pairs.

    Returns:
        The notes whose condition is truthy, in order.
    """
    return [note for note, condition in notes if condition]


def disambiguate_names(name_source_pairs: Sequence[tuple[str, str]]) -> list[str]:
    """Replace ambiguous names with their sources.

    Args:
        name_source_pairs: `(name, source)` pairs.

    Returns:
        For each pair, its name, or its source if a different source has the same name.
    """
    return [
        source
        if len({other_source for other_name, other_source in name_source_pairs if other_name == name}) > 1
        else name
        for name, source in name_source_pairs
    ]
