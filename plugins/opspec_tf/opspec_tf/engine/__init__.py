"""The engine that runs the suite's scenarios in TensorFlow."""

import json
import os
from collections.abc import Sequence
from types import MappingProxyType

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from opspec.plugin import Engine, Trainer, Training, Unavailable
from opspec_tf.engine.custom_loop import CustomLoop
from opspec_tf.engine.keras_fit import KerasFit


class TensorFlowEngine(Engine):
    # Keras's `fit` fails under the multi-worker strategy.
    strategies = MappingProxyType(
        {"mirrored-fit": "devices", "mirrored": "devices", "multi-worker": "processes"}
    )

    def __init__(self) -> None:
        tf.config.set_visible_devices([], "GPU")
        tf.config.threading.set_intra_op_parallelism_threads(1)
        cpu, half = tf.config.list_physical_devices("CPU")[0], tf.config.LogicalDeviceConfiguration
        tf.config.set_logical_device_configuration(cpu, [half(), half()])

    def build(self, training: Training) -> Trainer:
        if training.mode == "program":
            raise Unavailable("TensorFlow has no pass that fuses optimisers")
        if training.strategy is None:
            return CustomLoop(training, tf.distribute.get_strategy())
        if training.strategy == "multi-worker":
            return CustomLoop(training, self._cluster)
        # The default is collective operations, whose keys would clash with the cluster's.
        mirrored = tf.distribute.MirroredStrategy(
            ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
        )
        return (CustomLoop if training.strategy == "mirrored" else KerasFit)(training, mirrored)

    def launched_rank(self) -> int | None:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        jobs = resolver.cluster_spec().as_dict()
        if not jobs:
            return None
        return resolver.task_id + (resolver.task_type != "chief" and "chief" in jobs)

    def join(self, rank: int, ports: Sequence[int]) -> None:
        if ports:
            cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
            task = {"type": "worker", "index": rank}
            os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
            os.environ.update(no_grpc_proxy="127.0.0.1")  # Or gRPC would use any HTTP proxy.
        self._cluster = cluster = tf.distribute.MultiWorkerMirroredStrategy()

        def join_all(part: Tensor) -> Tensor:
            return tf.distribute.get_replica_context().all_gather(tf.identity(part), axis=0)

        self._joined = tf.function(
            lambda part: cluster.run(join_all, (part,)), [tf.TensorSpec([None], tf.int64)]
        )

    def gather(self, data: bytes) -> Sequence[bytes]:
        words = np.frombuffer(data + bytes(-len(data) % 8), np.int64)
        rest = self._joined(np.concatenate([[len(data)], words])).numpy()
        gathered = []
        while rest.size:
            gathered.append(rest[1:].tobytes()[: rest[0]])
            rest = rest[1 + (rest[0] + 7) // 8 :]
        return gathered
