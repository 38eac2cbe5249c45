"""A third party's module. It sums the rows, and then takes as many steps as a test wants."""

import threading
import time
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from chimod_server.module import Module
from chimod_server.passes.steps import Checkpoint
from clio_client.contract.options import Params, option
from clio_client.contract.results import Event, KMeansResult


@dataclass(frozen=True, eq=False)
class ToyParams(Params):
    module: ClassVar[str] = "toy"

    steps: int = option(1, int, "steps to take")
    need: int = option(0, int, "bytes to ask for")
    pause_at: int | None = option(None, int, "the step at which to idle until the gate opens")
    tag: str = option("", str, "what to tell `on_step`")


@dataclass(frozen=True, eq=False, kw_only=True)
class ToyResult(KMeansResult):
    resumed_at: np.ndarray


class Sum:
    def run(self, shard):
        parts = []
        yield from shard.scan(lambda block, *_: parts.append(block.array.sum(axis=0)), 1e-8)
        return np.sum(parts, axis=0)

    def merge(self, first, second):
        return first + second


class Toy(Module):
    params = ToyParams

    def create(self):
        self.gate, self.paused = threading.Event(), threading.Semaphore(0)
        self.on_step = lambda tag, resources: None
        self.alive = True

    def monitor(self):
        return {"answer": 42}

    def destroy(self):
        self.alive = False

    def admit(self, info, params):
        return params.need

    def fit(self, rows, params, context):
        total = yield from rows.run(Sum())
        first = int(context.resume.get("step", 0))
        yield Event(1, 0, stage="warming up")
        for step in range(first + 1, params.steps + 1):
            if step == params.pause_at and not context.resume:
                self.paused.release()
                while not self.gate.is_set():
                    time.sleep(0.001)
                    yield None
            self.on_step(params.tag, rows.resources)
            yield Event(step, 0)
            yield Checkpoint({"step": np.array(step)})
        return ToyResult(
            centers=total[None],
            counts=np.array([rows.info.rows]),
            objective=0.0,
            iterations=params.steps,
            stop_reason="iters",
            module="toy",
            resumed_at=np.array(first),
        )

    def admit_model(self, model):
        return 0

    def predict(self, rows, model):
        raise NotImplementedError
