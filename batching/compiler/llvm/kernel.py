"""A compiled graph, and its run on the threads that PyTorch is allowed."""

import contextlib
import functools
import os
from array import array
from collections.abc import Mapping, Sequence
from concurrent import futures

import torch
from torch import Tensor

from batching.compiler.ir.flow import Flow
from batching.compiler.ir.graph import Buffer, Graph, Space, Unsupported
from batching.compiler.ir.values import DOUBLE, FLOAT
from batching.compiler.llvm import driver, target
from batching.compiler.llvm.group import Group, buffers_of
from batching.compiler.llvm.memory import is_in_scratch
from batching.compiler.llvm.writer import Module

_MOST_LANES = 32
_MOST_TASKS = 256
# For one example.
_MOST_SCRATCH = 16 << 20
# Less work than this, in simple operations, is done before another thread has started.
_WORTH_A_THREAD = 4_000_000


def _choose_lanes(flow: Flow, cpu: target.Target, scratch: int) -> int:
    """Several registers' worth hide the latency of a short loop. A long one does that by itself."""
    floats = [x.type for x in flow.pure if x.type.is_float and not x.is_constant]
    bits = 32 if floats.count(FLOAT) > floats.count(DOUBLE) else 64
    size = sum(map(len, flow.bodies.values()))
    registers = 4 if size < 600 and scratch < 1 << 14 else 2 if size < 2000 else 1
    return max(8, min(_MOST_LANES, registers * cpu.bits // bits))


def task_size(count: int, sums: int) -> int:
    """It decides the order of sums, so it must not depend on the number of threads."""
    tasks = max(8, min(_MOST_TASKS, (1 << 20) // max(sums, 1)))
    return -(-count // (tasks * _MOST_LANES)) * _MOST_LANES


@functools.cache
def _pool(process: int) -> futures.ThreadPoolExecutor:
    """A forked process has none of its parent's threads, so each has its own."""
    return futures.ThreadPoolExecutor(1024, "batching")


class Kernel:
    def __init__(self, graph: Graph, endings: Mapping[Buffer, int]) -> None:
        flow, cpu = Flow(graph), target.host()
        used = buffers_of(flow)
        # The caller's, in the order in which `run` takes their tensors.
        self.buffers = [x for x in used if x.space is not Space.SCRATCH]
        scratch = sum(x.size * x.bits // 8 for x in used if is_in_scratch(x))
        if scratch > _MOST_SCRATCH:
            raise Unsupported("the tensors of one example are too large")
        module = Module(cpu, _choose_lanes(flow, cpu, scratch))
        group = Group(module, flow, self.buffers, endings)
        self.code = module.compile()
        self.header = [
            self.code.address("group"),
            module.lanes,
            group.memory.size,
            len(group.stacks),
        ]
        self.runner = driver.runner(cpu)
        # A guess, in which a loop of unknown length has a hundred rounds.
        self.work = 0
        for block in flow.order:
            rounds = (loop.head.trips or 100 for loop in flow.loops_around(block))
            self.work += functools.reduce(int.__mul__, rounds, flow.cost(block))

    def run(
        self, tensors: Sequence[Tensor], count: int, first: int, task: int
    ) -> tuple[int, Tensor]:
        """A bit for each ending that some example has come to, and the ending of each example.

        A tensor that is not shared has its examples, or for a sum its tasks, in dim 0.
        """
        endings = torch.empty(count + _MOST_LANES, dtype=torch.uint8, device="cpu")
        fields = [*self.header, count, first, task, endings.data_ptr(), 0, 0, 0]
        # A tensor that PyTorch knows to be zero has no memory. Autograd makes some.
        tensors = [x if x.data_ptr() else x.clone() for x in tensors]
        for buffer, tensor in zip(self.buffers, tensors):
            stride = 0 if buffer.space is Space.SHARED else tensor.stride(0) * tensor.element_size()
            fields += tensor.data_ptr(), stride
        job = array("q", fields)
        threads = min(torch.get_num_threads(), count // task, count * self.work // _WORTH_A_THREAD)
        if threads > 1:
            self._share(job, threads, (tensors, endings))
        else:
            self.runner(job.buffer_info()[0])
        if job[driver.SEEN] & driver.FAILED:
            raise MemoryError("A compiled kernel has found no memory for its examples.")
        return job[driver.SEEN], endings

    def _help(self, job: "array[int]", keeps: object) -> None:
        """Its arguments keep the memory alive, should the caller be interrupted while it waits."""
        self.runner(job.buffer_info()[0])

    def _share(self, job: "array[int]", threads: int, keeps: object) -> None:
        pool, helpers = _pool(os.getpid()), []
        try:
            # Once the main thread has ended, the pool takes no more work.
            with contextlib.suppress(RuntimeError):
                for _ in range(threads - 1):
                    helpers.append(pool.submit(self._help, job, keeps))
            self._help(job, keeps)
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        finally:
            job[driver.STOP] = 1
