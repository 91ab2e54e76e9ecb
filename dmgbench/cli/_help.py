"""Help output that lists a command's options in sections."""

from typing import Any

import click

MAIN_OPTIONS, SCENE_OPTIONS, ADVANCED_OPTIONS = "Options", "Scene options", "Advanced options"


class SectionOption(click.Option):
    """An option that `SectionedCommand` lists under the heading `section`."""

    def __init__(self, *args: Any, section: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.section = section


class SectionedCommand(click.Command):
    """A command whose help lists the main options first, then the scene options and the advanced options."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records_by_section: dict[str, list[tuple[str, str]]] = {
            MAIN_OPTIONS: [],
            SCENE_OPTIONS: [],
            ADVANCED_OPTIONS: [],
        }
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                records_by_section[option.section if isinstance(option, SectionOption) else MAIN_OPTIONS].append(record)
        for heading, section_records in records_by_section.items():
            if section_records:
                with formatter.section(heading):
                    formatter.write_dl(section_records)
