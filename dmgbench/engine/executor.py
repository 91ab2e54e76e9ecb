"""Selection of the local or Dask executor from the execution options."""

from dmgbench.engine.executors.local import ExecutionOptions, Executor
from dmgbench.models.damage_model import DamageModel

__all__ = ["ExecutionOptions", "Executor", "open_executor"]


def open_executor(model: DamageModel, execution_options: ExecutionOptions | None = None) -> Executor:
    """Create the executor for one job.

    Args:
        model: Loaded model that serves the job's requests.
        execution_options: The worker count, batch size and scheduler. None selects the defaults.

    Returns:
        An executor, to be used as a context manager.

    Raises:
        DmgbenchError: If the cluster is unavailable or cannot load the model.
    """
    execution_options = execution_options or ExecutionOptions()
    if execution_options.scheduler is None:
        return Executor(model, execution_options)
    from dmgbench.engine.executors.dask import DaskExecutor

    return DaskExecutor(model, execution_options)
