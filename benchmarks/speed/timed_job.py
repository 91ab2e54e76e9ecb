"""Time one API function on a loaded model, and print the measurements as a line of JSON.

    python -P benchmarks/speed/timed_job.py FUNCTION MODEL WARM_UP_INPUTS INPUTS [--replay] [--cores N]...

FUNCTION is infer_folder, evaluate or assess_scene. Each INPUTS is a directory of pairs, or PRE,POST for a scene. The
time includes starting the worker processes, but not loading the model or the warm-up run.

This file imports only the documented API, so that the interpreter of an earlier release can run it too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

import dmgbench


class ReplayModel(dmgbench.DamageModel):
    """GPU model stub that caches a model's predictions during the warm-up run and replays them afterwards.

    All windows of a scene differ, so a cache miss after the warm-up returns the first prediction of the same shape.
    """

    is_recording = True

    def __init__(self, model: dmgbench.DamageModel) -> None:
        self.model, self.predictions, self.card = model, {}, replace(model.card, device="cuda:0")
        self.votes, self.multiple, self.window = model.votes, model.multiple, model.window

    def prepare(self, pre, post):
        return pre, post

    def forward(self, inputs):
        predictions = []
        for pre, post in zip(*inputs, strict=True):
            cache_key, default_key = (pre.shape, pre[::128, ::128].tobytes()), pre.shape
            if cache_key not in self.predictions and not self.is_recording:
                cache_key = default_key
            if cache_key not in self.predictions:
                inputs = self.model.prepare(pre[None], post[None])
                [self.predictions[cache_key]] = self.model.decide(self.model.forward(inputs))
                self.predictions.setdefault(default_key, self.predictions[cache_key])
            predictions.append(self.predictions[cache_key])
        return predictions

    def decide(self, scores):
        return scores


def run_timed_job(
    python_path: str | Path, function_name: str, model_name: str, inputs: Sequence[str | Path], *options: str
) -> list[dict]:
    """Run this script with the interpreter `python_path`, and return its parsed JSON measurements."""
    command = [python_path, "-P", __file__, function_name, model_name, *inputs, *options]
    return list(map(json.loads, subprocess.check_output(command).splitlines()))


def create_replay_model(model_name: str) -> ReplayModel:
    """Wrap `model_name` in a `ReplayModel`, and patch the swap check's reference model if the release has one."""
    with suppress(ImportError):
        from dmgbench.models import reference_model

        replayed_reference = ReplayModel(reference_model.get_reference_model("cpu"))
        reference_model._load_reference_model = lambda device: replayed_reference
    return ReplayModel(dmgbench.load_model(model_name, device="cpu", precision="int8"))


def measure_api_call(function_name: str, model: dmgbench.DamageModel, input_argument: str) -> dict:
    with tempfile.TemporaryDirectory() as output_directory:
        start_times, start_time, start_cpu_time = os.times(), time.perf_counter(), time.process_time()
        if function_name == "evaluate":
            dmgbench.evaluate(model, input_argument, include_trained=True)
        else:
            getattr(dmgbench, function_name)(model, *input_argument.split(","), output_directory)
        return {
            "seconds": time.perf_counter() - start_time,
            "main_cpu_seconds": time.process_time() - start_cpu_time,
            "total_cpu_seconds": sum(os.times()[:4]) - sum(start_times[:4]),
        }


def restrict_to_cores(core_ids: Iterable[int]) -> None:
    for thread_directory in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread_directory.name), core_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument_name in ("function", "model", "warm_up_inputs", "inputs"):
        parser.add_argument(argument_name)
    parser.add_argument("--replay", action="store_true", help="Replace the network with its stored predictions.")
    parser.add_argument("--cores", type=int, action="append", help="Run on this many cores. May be repeated.")
    arguments = parser.parse_args()
    model = create_replay_model(arguments.model) if arguments.replay else dmgbench.load_model(arguments.model)
    measure_api_call(arguments.function, model, arguments.warm_up_inputs)
    ReplayModel.is_recording = False
    all_core_ids = sorted(os.sched_getaffinity(0))
    for core_count in arguments.cores or [len(all_core_ids)]:
        restrict_to_cores(all_core_ids[:core_count])
        json.dump(measure_api_call(arguments.function, model, arguments.inputs), sys.stdout)
        print(flush=True)


if __name__ == "__main__":
    main()
