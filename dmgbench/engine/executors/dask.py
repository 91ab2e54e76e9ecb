"""The executor for a Dask cluster. Each worker process loads the model once and runs one batch per task."""

import io
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import cloudpickle
from msgspec.structs import replace

from dmgbench.core.errors import DmgbenchError, build_missing_extra_error
from dmgbench.core.hardware import ALL_GPUS
from dmgbench.core.model_metadata import ModelCard, ModelSpec
from dmgbench.core.stage_timer import StageTimer
from dmgbench.engine.executors.local import ExecutionOptions, Executor, copy_with_merged_card
from dmgbench.models import catalog, registry
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.predictor import Predictor

CONNECT_TIMEOUT_S = 10
WORKER_TIMEOUT_S = 120  # the maximum time that a cluster may have no workers
BATCHES_PER_THREAD = 3

_model_load_lock = threading.Lock()


class _WorkerModelConfig(NamedTuple):
    """The arguments that a worker needs to load the model."""

    spec: ModelSpec
    working_directory: Path  # the caller's working directory, which may contain the model's module
    run_id: str  # invalidates the workers' model cache on each run, since a weights file may have changed


class DaskExecutor(Executor):
    """Runs `run` on a cluster, and retries the batches of failed workers. `map` and `predictor` run locally."""

    is_remote = True

    def __init__(self, model: DamageModel, execution_options: ExecutionOptions) -> None:
        """Load the model on every worker.

        Args:
            model: A model loaded by name or from a file.
            execution_options: Options whose `scheduler` is set.

        Raises:
            DmgbenchError: If the model has no `spec`, the cluster is unavailable, or a worker has different weights.
        """
        if model.spec is None:
            raise DmgbenchError(f"A cluster cannot load {model.card.name}. Specify the model by name or file path.")
        if model.spec.device == ALL_GPUS:
            raise DmgbenchError(f"{ALL_GPUS} does not apply to a cluster. Start one Dask worker for each GPU.")
        self._address = address = str(execution_options.scheduler)
        self._config = _WorkerModelConfig(_resolve_spec_paths(model.spec), Path.cwd(), uuid4().hex)
        with _connect_client(address) as client:
            futures = [
                client.submit(
                    _describe_worker_model, self._config, workers=[worker], allow_other_workers=True, pure=False
                )
                for worker in client.nthreads()
            ]
            self._cards, batch_sizes = zip(*(_wait_for_result(client, future) for future in futures), strict=True)
        for card in self._cards:
            if card.weights_sha256 != model.card.weights_sha256:
                raise DmgbenchError(
                    f"Weights mismatch for {model.card.name} on cluster {address}: expected SHA-256 "
                    f"{model.card.weights_sha256}, got {card.weights_sha256}. "
                    "Copy the same weights file to every worker."
                )
        super().__init__(model, ExecutionOptions(batch_size=execution_options.batch_size or max(batch_sizes)))

    @property
    def model(self) -> DamageModel:
        return copy_with_merged_card(super().model, self._cards)

    def run[Item, Result](
        self,
        process_item: Callable[[Item, Predictor], Result],
        items: Iterable[Item],
        *,
        pixel_count: float = 0,
        with_features: bool = False,
        timer: StageTimer | None = None,
    ) -> Iterator[Result]:
        with _connect_client(self._address) as client:
            # Submit the setup once, as a task: scattered data is lost if the worker that holds it dies.
            setup_payload = _pickle_with_absolute_paths((self._config, pixel_count, process_item))
            setup_future = client.submit(bytes, setup_payload, pure=False)
            pending_futures: deque[Any] = deque()
            for batch in batched(items, self.batch_size):
                batch_payload = _pickle_with_absolute_paths(batch)
                pending_futures.append(
                    client.submit(_run_batch, setup_future, batch_payload, with_features, pure=False)
                )
                while len(pending_futures) > BATCHES_PER_THREAD * sum(client.nthreads().values()):
                    yield from _wait_for_result(client, pending_futures.popleft())
            while pending_futures:
                yield from _wait_for_result(client, pending_futures.popleft())


@contextmanager
def _connect_client(address: str) -> Iterator[Any]:
    """Yield a client once the cluster has a worker, and convert cluster failures to `DmgbenchError`."""
    try:
        import distributed
    except ImportError as error:
        raise build_missing_extra_error("--scheduler", "cluster") from error
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DmgbenchError(
            f"Cannot reach a Dask scheduler at {address}: {str(error).rstrip('.')}. "
            "Specify the address that `dask scheduler` prints."
        ) from error
    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT_S)
        yield client
    except distributed.KilledWorker as error:
        raise DmgbenchError(
            f"Several workers of {address} died on the same item, probably because they ran out of memory. "
            "Give each worker more memory or fewer threads, and rerun the command."
        ) from error
    except distributed.exceptions.WorkerStartTimeoutError as error:
        raise DmgbenchError(
            f"The cluster at {address} has had no worker for {WORKER_TIMEOUT_S} s. "
            f"Start one with `dask worker {address}`, and rerun the command."
        ) from error
    except Exception as error:
        if client.status == "running" and not isinstance(error, CancelledError | distributed.comm.CommClosedError):
            raise  # the task itself raised this error
        raise DmgbenchError(
            f"Lost the connection to the Dask scheduler at {address}. Restart it, and rerun the command."
        ) from error
    finally:
        client.close()


def _wait_for_result(client: Any, future: Any) -> Any:
    while not future.done():
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT_S)
        with suppress(TimeoutError):
            return future.result(timeout=5)
    return future.result()


def _resolve_spec_paths(spec: ModelSpec) -> ModelSpec:
    path_by_field = {field: getattr(spec, field) for field in ("weights", "checkout", "python")}
    if spec.model not in catalog.MODEL_NAMES:
        path_by_field["model"] = spec.model
    return replace(
        spec,
        **{field: str(Path(path).absolute()) for field, path in path_by_field.items() if path and Path(path).exists()},
    )


def _pickle_with_absolute_paths(value: object) -> bytes:
    """Pickle `value` with every path made absolute, because workers have a different working directory."""

    class AbsolutePathPickler(cloudpickle.Pickler):
        def reducer_override(self, element: object) -> Any:
            return (
                (Path, (str(element.absolute()),)) if isinstance(element, Path) else super().reducer_override(element)
            )

    buffer = io.BytesIO()
    AbsolutePathPickler(buffer).dump(value)
    return buffer.getvalue()


def _describe_worker_model(model_config: _WorkerModelConfig) -> tuple[ModelCard, int]:
    with _model_load_lock:
        model = _load_cached_model(model_config)
    return model.card, model.default_batch_size


def _run_batch(setup_payload: bytes, batch_payload: bytes, with_features: bool) -> list[Any]:
    with _model_load_lock:
        model, process_item = _initialize_worker(setup_payload)
    items = pickle.loads(batch_payload)
    with Executor(model, ExecutionOptions(workers=0, batch_size=len(items))) as executor:
        return list(executor.run(process_item, items, with_features=with_features))


@lru_cache(maxsize=2)
def _initialize_worker(setup_payload: bytes) -> tuple[DamageModel, Callable[[Any, Predictor], Any]]:
    model_config, pixel_count, process_item = pickle.loads(setup_payload)
    model = _load_cached_model(model_config)
    model.configure_for_workload(pixel_count)
    return model, process_item


@lru_cache(maxsize=2)
def _load_cached_model(model_config: _WorkerModelConfig) -> DamageModel:
    if str(model_config.working_directory) not in sys.path:
        sys.path.append(str(model_config.working_directory))
    return registry.load_model_from_spec(model_config.spec)
