"""The names of horovod.elastic. Each raises an error that says what to use instead."""

from typing import NoReturn


def run(*arguments: object, **keywords: object) -> NoReturn:
    raise NotImplementedError(
        "Halay has no hvd.elastic. Save checkpoints, and let `halayrun --max-restarts K "
        "--min-np N` restart the job on the hosts that remain"
    )


class HostsUpdatedInterrupt(RuntimeError):
    """Programs catch this. Halay never raises it."""


class State:
    def __init__(self, *arguments: object, **keywords: object) -> None:
        run()


run_fn = run
ElasticSampler = KerasState = ObjectState = TorchState = State
CommitStateCallback = UpdateBatchStateCallback = UpdateEpochStateCallback = State
