"""Compare TensorFlow's step on the mesh with the same model on the JAX backend."""

from __future__ import annotations

import multiprocessing
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

from absl import app, flags

import tfdist
from benchmarks.processes import apart
from benchmarks.ratios import summary

_NAMES = "small-mlp,deephit,wide-mlp,cnn,lstm,transformer,embedding"
_MODELS = flags.DEFINE_list("models", _NAMES, "Which to time.")
_PARTS = flags.DEFINE_list("parts", "speed,arithmetic", "Which of the two to run.")
_ROUNDS = flags.DEFINE_integer("rounds", 7, "Timed epochs on each backend.", lower_bound=1)
_DEVICES = 4


def serve(backend: str, link: Connection) -> None:
    """For each model name that arrives, run a call of two epochs and send both their times."""
    tfdist.setup(backend=backend)
    import keras

    from benchmarks.models.workloads import WORKLOADS

    made: dict[str, Any] = {}
    marks: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: marks.append(time.perf_counter())
    )
    while name := link.recv():
        load = WORKLOADS[name]
        if name not in made:
            made = {name: (load.model(), load.data())}
        (model, data), began = made[name], time.perf_counter()
        tfdist.fit(model, *data, load.batch_size, 2, 0, [clock], strategy="mesh")
        link.send((marks[-2] - began, marks[-1] - marks[-2]))


def compare_speed(names: list[str], rounds: int) -> None:
    """The backends take turns, each in a process of its own."""
    context, links = multiprocessing.get_context("spawn"), []
    for backend in ("tensorflow", "jax"):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(backend, theirs), daemon=True).start()
        links.append(ours)

    def turn(name: str) -> list[tuple[float, float]]:
        return [(link.send(name), link.recv())[1] for link in links]

    print("On one device, TensorFlow's step on the mesh is this many times as fast as JAX's")
    for name in names:
        (bridged, _), (native, _) = turn(name)
        ratios = [on_jax[1] / on_mesh[1] for on_mesh, on_jax in map(turn, [name] * rounds)]
        start = f"first epoch {bridged:.1f} s, and on JAX {native:.1f} s"
        print(f"  {name:<12}{summary(ratios, 0.95, 2)}  {start}", flush=True)
    for link in links:
        link.send(None)


def arithmetic_share(name: str) -> float:
    """Return a device's share of one device's arithmetic, by the compiler's count."""
    tfdist.setup(_DEVICES, "tensorflow")
    from benchmarks.models.workloads import WORKLOADS
    from tfdist.engines.mesh import steps
    from tfdist.hardware import tf_devices

    load, found = WORKLOADS[name], []
    data = load.make_data(load.build(), load.batch_size)
    vet, probe = steps.MeshStep._check_fits_memory, tf_devices.probe

    def count(step: Any, program: Any) -> None:
        found.append(program.cost_analysis()["flops"])
        vet(step, program)

    with mock.patch.object(steps.MeshStep, "_check_fits_memory", count):
        tfdist.fit(load.model(), *data, load.batch_size, verbose=0, strategy="mesh")
        with mock.patch.object(tf_devices, "probe", lambda m: replace(probe(m), accelerators=())):
            tfdist.fit(load.model(), *data, load.batch_size, verbose=0, strategy="mesh")
    return found[0] / found[-1]


def main(_: list[str]) -> None:
    if "speed" in _PARTS.value:
        compare_speed(_MODELS.value, _ROUNDS.value)
    for name in ("cnn", "transformer") if "arithmetic" in _PARTS.value else ():
        share = apart(arithmetic_share, name) * _DEVICES
        print(f"{name}: each of {_DEVICES} devices does {share:.2f}/{_DEVICES} (target 1.15)")


if __name__ == "__main__":
    app.run(main)
