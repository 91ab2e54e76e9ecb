"""Execution of the commands in a guide in docs/."""

import re
import shlex
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
CODE_BLOCK_PATTERN = re.compile(r"(?P<lead>.*?)^```(?P<language>\w*)\n(?P<text>.*?)^```$", re.S | re.M)


def run_guide(file_name, run_cli, before_command=lambda arguments: None):
    """Run a guide's `sh` blocks in the working directory. A block that follows "`FILE`:" is saved as that file.

    Args:
        file_name: The guide's file name in docs/.
        run_cli: The `run_cli` fixture.
        before_command: A hook that receives each command's arguments, to simulate manual steps such as labeling.

    Returns:
        The result of each command.
    """
    cli_results = []
    for block_match in CODE_BLOCK_PATTERN.finditer((DOCS_DIRECTORY / file_name).read_text("utf-8")):
        if file_match := re.search(r"`([\w/-]+\.\w+)`:\s*$", block_match["lead"]):
            Path(file_match[1]).write_text(block_match["text"], "utf-8")
        elif block_match["language"] == "sh":
            for line in block_match["text"].replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "dmgbench", line
                before_command(arguments)
                cli_results.append(run_cli(*arguments))
                assert cli_results[-1].exit_code == 0, f"{line}\n{cli_results[-1].output}"
    return cli_results
