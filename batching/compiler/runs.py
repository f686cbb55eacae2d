"""One call of a compiled function: its chunks, the examples that leave, and its gradients."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.compiler import cache, replay
from batching.compiler.ir.graph import Space
from batching.compiler.program import Backward, Launch, Program, laid_out
from batching.compiler.staging.whole import Ending
from batching.core import fallbacks, settings
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.errors import user_place
from batching.core.internals import hollow, modes, native, operators
from batching.core.values.inputs import Batch
from batching.core.values.outputs import Piece
from batching.core.values.selections import Selection, versions
from batching.rules.dispatch.loader import load
from batching.schedule import calls, loop, runner, steps
from batching.schedule.assembly import pieces
from batching.schedule.assembly.assembler import Assembler
from batching.schedule.groups import Result
from batching.schedule.plan import Plan

# A larger input, in elements for each example, is only checked by its version.
_COPIED = 256


class Run:
    def __init__(self, plan: Plan, batch: Batch, program: Program, values: list[Any]) -> None:
        self.plan, self.batch, self.program, self.values = plan, batch, program, values
        self.scalars = program.scalars(values)
        # By the number of each mapped value, its place among the leaves.
        self.places = dict(program.reads.mapped)

    def result(self) -> Any:
        plan, batch = self.plan, self.batch
        assembler = Assembler(plan.options, batch.size)
        if plan.in_one_piece:
            assembler.add_all(self.run(batch))
        else:
            calls.each_chunk(
                plan, batch, lambda _, chunk: assembler.add_all(self.run(chunk)), lambda: False
            )
        return assembler.result()

    def _rows_of(self, chunk: Selection, number: int) -> Tensor:
        leaf, dim = chunk.leaves[self.places[number]], chunk.dims[self.places[number]]
        return leaf.movedim(dim, 0) if dim else leaf  # type: ignore[no-any-return]

    def run(self, chunk: Selection) -> list[Result]:
        results, left = self.finished(chunk)
        return results if left is None else results + self._left(chunk, left)

    def finished(self, chunk: Selection) -> tuple[list[Result], Tensor | None]:
        """What the kernel gives, and the rows of the examples that have left it."""
        program, staged = self.program, self.program.staged
        inputs = [
            laid_out(
                self._rows_of(chunk, x.number)
                if x.buffer.space is Space.MAPPED
                else self.values[x.number],
                x.strides,
            )
            for x in staged.inputs
        ]
        launch = Launch(chunk.size, self.batch.offset + chunk.start, self.scalars)
        if program.is_tracked:
            # The backward pass reads them again, while the loop may have kept other values.
            inputs = [
                x.clone()
                if x.numel() <= _COPIED * (chunk.size + 1000) or n in staged.written
                else x
                for n, x in enumerate(inputs)
            ]
            node = _Node(self, chunk, launch)
            outputs = _Compiled.apply(node, *inputs)  # type: ignore[no-untyped-call]
            seen, endings = node.seen, node.endings
        else:
            seen, endings, outputs = program.run(launch, inputs)
        results: list[Result] = []
        for number, (ending, own) in enumerate(_by_ending(staged.endings, outputs), 1):
            if seen >> number & 1:
                rows = (
                    None
                    if seen == 1 << number
                    else (endings[: chunk.size] == number).nonzero()[:, 0]
                )
                results.append(self._piece(chunk, ending, own, rows))
        return results, (endings[: chunk.size] == 0).nonzero()[:, 0] if seen & 1 else None

    def _piece(
        self, chunk: Selection, ending: Ending, outputs: Sequence[Tensor], rows: Tensor | None
    ) -> Result:
        like, staged = ending.piece, self.program.staged
        found = iter(outputs if rows is None else [x[rows] for x in outputs])
        leaves = [
            x if dim is None else next(found).movedim(0, dim) if dim else next(found)
            for x, dim in zip(like.leaves, like.dims)
        ]
        for place, written in zip(staged.written, found):
            self._rows_of(chunk, staged.inputs[place].number)[... if rows is None else rows] = (
                written
            )
        piece = Piece(leaves, like.dims, like.tree)
        return (
            (piece, chunk.start, chunk.size)
            if rows is None
            else (piece, rows + chunk.start, len(rows))
        )

    def _left(self, chunk: Selection, rows: Tensor) -> list[Result]:
        cause = f"{len(rows)} of {chunk.size} examples have left the kernel, and run again"
        cure = "Avoid errors, ints beyond 64 bits, and lists or recursion without a bound."
        fallbacks.record("left", runner.new_level(self.plan, len(rows)), cause, cure, user_place())
        selection = chunk.take(rows)
        before = versions(selection.leaves)
        results = self.ordinary(
            self.plan.blank(), selection, rows + self.batch.offset + chunk.start
        )
        changed = zip(before, versions(selection.leaves), chunk.dims)
        for n, (old, new, dim) in enumerate(changed):
            if dim is not None and old != new:
                chunk.leaves[n].index_copy_(dim, rows, selection.leaves[n])
        return [
            (piece, chunk.start + (rows[own : own + size] if type(own) is int else rows[own]), size)
            for piece, own, size in results
        ]

    def ordinary(self, plan: Plan, selection: Selection, examples: Tensor) -> list[Result]:
        """Run some examples as a batch of their own. If they draw, as plain calls."""
        load()
        staged, batch = self.program.staged, copy.copy(self.batch)
        batch.leaves, batch.dims, batch.size = selection.leaves, selection.dims, selection.size
        batch.numbers, batch.partial = examples, "some examples have run in a kernel"
        if not staged.generators:
            return steps.Schedule(plan, batch).run(batch)
        options = copy.copy(plan.options)
        sources = [n if n is None else self.values[n] for n in staged.generators]
        seeds = list(zip(sources, self.scalars[staged.seeds].tolist()))
        keys = examples.tolist() if options.randomness == "different" else [0] * batch.size
        options.func = replay.replaying(options.func, seeds, keys)
        return list(loop.Loop(options, batch, batch, None).run(None, {}, []))


def _by_ending(endings: Sequence[Ending], outputs: Sequence[Any]) -> list[tuple[Ending, list[Any]]]:
    rest = iter(outputs)
    return [(ending, [next(rest) for _ in ending.outputs]) for ending in endings]


def _in_full_pass(function: Callable[[bool], Any]) -> Any:
    """Call it inside a backward pass that wants every gradient, and tell it if there can be none.

    Examples that rejoin try out autograd's nodes, which inside `torch.autograd.grad` would compute
    only what that call has asked for.
    """
    found: list[Any] = []
    own = settings.current()

    def call(_: Tensor) -> None:
        found.append(None)
        settings.restore(own)
        found.append(function(True))

    try:
        (leaf := torch.zeros((), requires_grad=True)).register_hook(call)  # type: ignore[no-untyped-call]
        leaf.backward()  # type: ignore[no-untyped-call]
    except RuntimeError:  # inside a transform, unless it is the function's own
        if found:
            raise
    return found.pop() if found else function(False)


class _Swap(modes.Mode):
    def __init__(self, twins: dict[int, Tensor]) -> None:
        super().__init__()
        self.twins = twins

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        return self.proceed(
            func, *modes.substitute(lambda x: self.twins.get(id(x), x), (args, kwargs))
        )


class _Node:
    """A chunk's run, for its backward pass."""

    seen: int
    endings: Tensor
    # For each ending, which of the optional inputs each example has used.
    uses: list[Tensor]

    def __init__(self, run: Run, chunk: Selection, launch: Launch) -> None:
        self.run, self.chunk, self.launch = run, chunk, launch
        self.settings = settings.current()

    def gradients(
        self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None]
    ) -> Sequence[Tensor | None]:
        program = self.run.program
        given = [x for x in cotangents if x is not None]
        is_plain = not (torch.is_grad_enabled() or native.depth() or operators.in_forward_ad())
        is_plain &= all(
            type(x) is Tensor and not native.is_wrapped(x) and not native.is_legacy_batched(x)
            for x in given
        )
        if is_plain and (backward := program.prepare_backward(cache.lock)) is not None:
            inputs = [laid_out(x, y.strides) for x, y in zip(inputs, program.staged.inputs)]
            found = program.pull_back(backward, self.launch, inputs, cotangents)
            used = self._used(backward, cotangents)
            return [
                None if n not in used else torch.zeros_like(inputs[n]) if x is None else x
                for n, x in enumerate(found)
            ]
        return self._ordinary_gradients(inputs, cotangents)

    def _used(self, backward: Backward, cotangents: Sequence[Tensor | None]) -> set[int]:
        """The places of the inputs that get a gradient at all."""
        staged, found = self.run.program.staged, set[int]()
        ways = _by_ending(staged.endings, list(zip(backward.reached, cotangents)))
        for number, (_, own) in enumerate(ways, 1):
            if not self.seen >> number & 1:
                continue
            reached = {n for places, cotangent in own if cotangent is not None for n in places}
            if staged.optional:
                uses = self.uses[number - 1].view(torch.uint8)
                if self.seen != 1 << number:
                    uses = uses[self.endings[: len(uses)] == number]
                reached -= {n for n, x in zip(staged.optional, uses.amax(0).tolist()) if not x}
            found |= reached
        return found

    def _ordinary_gradients(
        self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None]
    ) -> Sequence[Tensor | None]:
        """Run the function again, with all that it has read as it was."""
        program, before, pairs = self.run.program, settings.current(), []
        try:
            settings.restore(self.settings)
            with program.reads.restored(self.run.values):
                # One input may be computed from another, and that way is not ours to count.
                twins = [x.view_as(x) for x in inputs]
                for number, (ending, own) in enumerate(
                    _by_ending(program.staged.endings, cotangents), 1
                ):
                    if self.seen >> number & 1 and any(x is not None for x in own):
                        rows = (self.endings[: self.chunk.size] == number).nonzero()[:, 0]
                        outputs = _in_full_pass(functools.partial(self._again, twins, ending, rows))
                        pairs += [
                            (x, y, rows)
                            for x, y in zip(outputs, own)
                            if y is not None and x.requires_grad
                        ]
        finally:
            settings.restore(before)
        wanted = [x for x in twins if x.requires_grad]
        if not pairs:
            return [None] * len(inputs)
        outputs, weights = (
            [x for x, _, _ in pairs],
            [y.index_select(0, rows) for _, y, rows in pairs],
        )
        found = iter(
            torch.autograd.grad(outputs, wanted, weights, create_graph=before[0], allow_unused=True)
        )
        return [next(found) if x.requires_grad else None for x in twins]

    def _again(
        self, twins: list[Tensor], ending: Ending, rows: Tensor, may_rejoin: bool
    ) -> list[Tensor]:
        run, staged = self.run, self.run.program.staged
        chunk, shared = (
            Selection(list(self.chunk.leaves), list(self.chunk.dims), self.chunk.size),
            {},
        )
        for given, twin in zip(staged.inputs, twins):
            if given.buffer.space is Space.MAPPED:
                chunk.leaves[run.places[given.number]], chunk.dims[run.places[given.number]] = (
                    twin,
                    0,
                )
            else:
                shared[id(run.values[given.number])] = twin
        options = copy.copy(run.plan.options)
        options.fallback, options.reduce, options.ragged = "allow", None, "error"
        assembler, again = (
            Assembler(options, len(rows)),
            (chunk.take(rows), rows + self.launch.first),
        )
        assembler.add_all(
            modes.call_under(
                _Swap(shared),
                run.ordinary,
                run.plan.blank(options) if may_rejoin else Plan(options),
                *again,
            )
        )
        piece = assembler.first
        assert piece is not None
        piece.leaves = assembler.leaves()
        pieces.conform(options, ending.piece, 0, piece, 0)
        return [x.movedim(dim, 0) for x, dim in zip(piece.leaves, piece.dims) if dim is not None]


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: _Node, *inputs: Tensor) -> tuple[Tensor, ...]:
        program = node.run.program
        node.seen, node.endings, outputs = program.run(node.launch, inputs)
        if program.staged.optional:
            node.uses = [own[-1].detach() for _, own in _by_ending(program.staged.endings, outputs)]
        ctx.node = node
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(x for x, y in zip(outputs, program.outputs) if not y.is_tracked)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        inputs, node = ctx.saved_tensors, ctx.node
        if not hollow.keeps_graph():  # it holds the arguments of the call
            del ctx.node
        return None, *node.gradients(inputs, cotangents)
