"""Run the GPU tests and every GPU benchmark, on a machine that needs only Python 3.12, pip and a CUDA build of torch.

    python -m benchmarks.speed.gpu XBD gpu.md [--release DIR] [--wheels DIR] [--only PART]...

XBD contains labeled 1024 px pairs. The project is installed into a temporary environment that inherits this
interpreter's packages. Each part is a subprocess with a timeout, so a failure affects only that part.
"""

import argparse
import site
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
TIMEOUTS_S = {"tests": 240, "jobs": 300, "network": 300, "decoding": 120}
TEST_PATHS = [
    "tests/engine/test_builtin_models.py",
    "tests/models/runtime/test_devices.py",
    "tests/models/test_networks.py",
]
BENCHMARK_PACKAGES = ["pytest", "hypothesis", "nvidia-nvcomp-cu13<6", "nvidia-nvimgcodec-cu13[nvjpeg,nvtiff]"]


def create_environment(environment_directory: Path, checkout_directory: Path, wheel_directory: Path | None) -> Path:
    """Install a checkout into a new virtual environment, and return its interpreter."""
    venv.create(environment_directory, symlinks=True)
    [site_directory] = environment_directory.glob("lib/python*/site-packages")
    (site_directory / "parent.pth").write_text(
        "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    )
    python_path = environment_directory / "bin" / "python"
    offline_options = ["--no-index", "--no-deps", "--no-build-isolation"]
    pip_arguments = [*offline_options, *wheel_directory.glob("*.whl")] if wheel_directory else BENCHMARK_PACKAGES
    subprocess.run(
        [python_path, "-m", "pip", "install", "--quiet", *pip_arguments, "--editable", checkout_directory], check=True
    )
    return python_path


def run_with_timeout(command: list, timeout_seconds: float) -> tuple[str, bool]:
    """Return the output of a command, and whether it succeeded."""
    try:
        process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, timeout=timeout_seconds)
        output, error_output = process.stdout, process.stderr[-3000:] + b"\nFAILED" if process.returncode else b""
    except subprocess.TimeoutExpired as error:
        output, error_output = error.stdout or b"", b"\nTIMED OUT after %d s" % timeout_seconds
    return (output + error_output).decode(errors="replace"), not error_output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--release", type=Path, help="A checkout of an earlier release, for comparison.")
    parser.add_argument("--wheels", type=Path, help="Install these wheels, instead of downloading missing packages.")
    parser.add_argument("--only", action="append", choices=TIMEOUTS_S, help="Run only this part. May be repeated.")
    arguments = parser.parse_args()
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("torch.cuda.is_available() is False. On a CPU, run benchmarks.speed.inference.")
    data_directory, report_text, failed_parts = arguments.data_directory.resolve(), "", []
    with tempfile.TemporaryDirectory() as work_directory:
        python_path, release_options = (
            create_environment(Path(work_directory, "current"), REPOSITORY_ROOT, arguments.wheels),
            [],
        )
        if arguments.release:
            release_python = create_environment(Path(work_directory, "release"), arguments.release, arguments.wheels)
            release_options = ["--release-python", release_python]
        arguments_by_part = {
            "tests": ["pytest", "-q", "-m", "gpu", "--no-header", "--tb=short", *TEST_PATHS],
            "jobs": ["benchmarks.speed.gpu_jobs", data_directory, *release_options],
            "network": ["benchmarks.speed.inference", data_directory, "--only", "network"],
            "decoding": ["benchmarks.speed.gpu_decoding", data_directory],
        }
        for part_name in arguments.only or TIMEOUTS_S:
            start_time = time.perf_counter()
            output, has_succeeded = run_with_timeout(
                [python_path, "-m", *arguments_by_part[part_name]], TIMEOUTS_S[part_name]
            )
            failed_parts += [] if has_succeeded else [part_name]
            section_text = f"## {part_name} ({time.perf_counter() - start_time:.0f} s)\n\n{output}\n"
            print(section_text, flush=True)
            report_text += section_text
            arguments.output_path.write_text(report_text)
    if failed_parts:
        sys.exit(f"Failed: {', '.join(failed_parts)}.")


if __name__ == "__main__":
    main()
