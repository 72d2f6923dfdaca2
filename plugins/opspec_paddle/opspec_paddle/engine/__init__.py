"""The engine that runs the suite's scenarios in Paddle."""

import os
from collections.abc import Sequence
from types import MappingProxyType

import paddle
from paddle import distributed

from opspec.plugin import Engine, Trainer, Training
from opspec_paddle.engine.dynamic import DynamicTrainer
from opspec_paddle.engine.program import ProgramTrainer


class PaddleEngine(Engine):
    # Not every platform's build of Paddle has the collective operations.
    strategies = MappingProxyType(
        {"dataparallel": "processes"} if paddle.is_compiled_with_distribute() else {}
    )

    def __init__(self) -> None:
        paddle.set_device("cpu")

    def build(self, training: Training) -> Trainer:
        return (ProgramTrainer if training.mode == "program" else DynamicTrainer)(training)

    def launched_rank(self) -> int | None:
        return distributed.get_rank() if distributed.get_world_size() > 1 else None

    def join(self, rank: int, ports: Sequence[int]) -> None:
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
        if ports:
            endpoints = [f"127.0.0.1:{port}" for port in ports]
            os.environ.update(
                GLOO_SOCKET_IFNAME="lo",
                MASTER_ADDR="127.0.0.1",
                MASTER_PORT=str(ports[0]),
                PADDLE_MASTER=endpoints[0],
                PADDLE_TRAINER_ID=str(rank),
                PADDLE_TRAINERS_NUM=str(len(ports)),
                PADDLE_CURRENT_ENDPOINT=endpoints[rank],
                PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
            )
        distributed.init_parallel_env()

    def gather(self, data: bytes) -> Sequence[bytes]:
        gathered: list[bytes] = []
        distributed.all_gather_object(gathered, data)
        return gathered
