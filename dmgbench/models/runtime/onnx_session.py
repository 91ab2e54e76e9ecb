"""ONNX Runtime configuration for the int8 graphs and for user-supplied ONNX files."""

import os
from typing import Any

import cv2

from dmgbench.core.hardware import count_usable_cores

INT8_DOT_PRODUCT_FEATURES = {"AVX512VNNI", "AVX_VNNI", "NEON_DOTPROD"}


def is_int8_faster_than_float() -> bool:
    """Return whether the CPU has AVX2 or int8 dot product instructions, which int8 needs to outperform float."""
    return bool(_get_cpu_features() & {"AVX2", *INT8_DOT_PRODUCT_FEATURES})


def _get_cpu_features() -> set[str]:
    return {cv2.getHardwareFeatureName(feature_id) for feature_id in range(256) if cv2.checkHardwareSupport(feature_id)}


def build_session_options(onnxruntime: Any, has_reduced_range: bool = False) -> Any:
    """Build the session options for CPU inference.

    Args:
        onnxruntime: Module returned by `import_onnxruntime`.
        has_reduced_range: Whether every int8 weight of the graph is between -64 and 64.

    Returns:
        `SessionOptions` that use `OMP_NUM_THREADS` threads if it is set, otherwise all usable cores.
    """
    session_options = onnxruntime.SessionOptions()
    session_options.log_severity_level = 4  # log only fatal errors, because every error is also raised
    thread_setting = os.environ.get("OMP_NUM_THREADS", "")  # torch also reads this variable, and Dask sets it
    session_options.intra_op_num_threads = int(thread_setting) if thread_setting.isdigit() else count_usable_cores()
    # Spinning idle threads would compete with the pipeline's decoder threads.
    session_options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without VNNI, the u8s8 kernels saturate on full-range weights. This selects the slower, exact u8u8 kernels.
    if not (has_reduced_range or _get_cpu_features() & INT8_DOT_PRODUCT_FEATURES):
        session_options.add_session_config_entry("session.x64quantprecision", "1")
    return session_options


def import_onnxruntime() -> Any:
    """Import and return `onnxruntime` with telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime
