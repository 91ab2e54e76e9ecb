"""Command-line interface for downloading and verifying the weights of published models."""

import click

from dmgbench.cli._help import SectionedCommand


@click.command("download", cls=SectionedCommand)
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("--mirror", metavar="URL", help="Fetch https://HOST/PATH from URL/HOST/PATH.  [env: DMGBENCH_MIRROR]")
@click.option("--dry-run", is_flag=True, help="Only list the files and their sizes.")
def run_command(names: tuple[str, ...], mirror: str | None, dry_run: bool) -> None:
    """Download a published model's weights.

    Select the model afterwards with --model NAME. The files go to your cache, or to the directory in DMGBENCH_CACHE.
    Repeat the command to resume a download or to verify the files.
    """
    from dmgbench.cli._output import print_lines, show_progress
    from dmgbench.core.files import format_megabytes
    from dmgbench.models.catalog import MODELS
    from dmgbench.models.named_model import XBD_LICENCE
    from dmgbench.workflows.weights.download import download, get_release, list_remote_files

    releases_by_model = {name: get_release(name) for name in map(str.lower, names)}
    for name, release in releases_by_model.items():
        print_lines(
            f"{name}: {release.page_url}",
            f"Licence: {MODELS[name].licence}. It trained on xBD, which is {XBD_LICENCE}.",
        )
        if dry_run:
            remote_files = list_remote_files(name, mirror=mirror)
            print_lines(
                *(f"{format_megabytes(remote_file.size_bytes):>10}  {remote_file.url}" for remote_file in remote_files)
            )
            print_lines(f"{format_megabytes(sum(remote_file.size_bytes for remote_file in remote_files)):>10}  total")
            continue
        with show_progress() as progress:
            result = download(name, mirror=mirror, progress=progress)
        if not result.fetched:
            checksum_note = "It was already downloaded, and matches its checksums."
        elif all(asset.published_checksum for asset in result.manifest.assets.values()):
            checksum_note = "It matches the published checksum."
        else:
            checksum_note = (
                f"No checksum is published, so the download's checksum is recorded in {result.manifest_path}."
            )
        print_lines(
            f"{format_megabytes(result.manifest.size_bytes)} in {result.weights_directory}",
            checksum_note,
            f"Use it with --model {name}.",
        )
