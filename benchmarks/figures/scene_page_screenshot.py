"""Capture the README's screenshot of the scene page, from a synthetic suburb. Requires Chromium and Playwright.

python -m benchmarks.figures.scene_page_screenshot
"""

import shutil
import tempfile
from pathlib import Path

import rasterio
from affine import Affine
from playwright.sync_api import sync_playwright

from dmgbench import assess_scene
from dmgbench.core.damage_classes import METRES_PER_PIXEL, Image
from dmgbench.data.synthetic.pair_generation import generate_pair

SCREENSHOT_PATH = Path(__file__).parents[2] / "docs" / "images" / "scene-page.jpg"
SCENE_TRANSFORM = Affine(METRES_PER_PIXEL, 0, 360_000, 0, -METRES_PER_PIXEL, 4_100_000)


def write_scene(output_path: Path, image: Image) -> Path:
    with rasterio.open(output_path, "w", "GTiff", *image.shape, "EPSG:32615", SCENE_TRANSFORM, "uint8") as dataset:
        dataset.write(image.transpose(2, 0, 1))
    return output_path


def main() -> None:
    pair = generate_pair(seed=3, size_px=1536)
    with tempfile.TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
        pre_path, post_path, output_directory = (
            Path(temporary_directory, name) for name in ("pre.tif", "post.tif", "out")
        )
        assess_scene(
            "slim",
            write_scene(pre_path, pair.pre),
            write_scene(post_path, pair.post),
            output_directory,
            title="A synthetic suburb",
        )
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1160, "height": 640})
        page.goto((output_directory / "report.html").as_uri())
        page.click("#rows tr:nth-child(20)")
        page.click("#zoom-out")
        page.eval_on_selector(  # the command shows the temporary directory
            "#command",
            "(node, path) => (node.textContent = node.textContent.replace(path, 'out'))",
            str(output_directory),
        )
        bottom_px = page.evaluate("document.querySelector('.explorer').getBoundingClientRect().bottom + scrollY")
        page.screenshot(
            path=SCREENSHOT_PATH,
            quality=80,
            full_page=True,
            clip={"x": 0, "y": 0, "width": 1160, "height": bottom_px + 6},
        )


if __name__ == "__main__":
    main()
