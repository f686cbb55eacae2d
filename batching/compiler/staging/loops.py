"""The order in which groups run, and loops.

A loop's body is first staged with the values that enter it. Whatever comes back different becomes a
parameter of its head, and the body is staged again, until all that comes back fits. Groups of
another form get a head of their own.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from batching.compiler.arrays import Again, Storage
from batching.compiler.ir.graph import Block
from batching.compiler.ir.values import Value
from batching.compiler.staging import budget, nested
from batching.compiler.staging.joins import Joins, Meeting, Slot
from batching.compiler.staging.state import Gone, Rolled, learn
from batching.python import calls, forms, iteration
from batching.python.machine import Group
from batching.python.syntax.program import Program
from batching.python.values import TENSORS, kind_of

_MOST_HEADS, _MOST_ATTEMPTS, _MOST_EXITS = 12, 60, 64
# A loop of a known length is unrolled if it has no more rounds, and no more operations in all.
_SHORT, _CHEAP = 32, 200
# From so many rounds on, a loop is long enough to pay for a kernel.
_LONG = 16


@functools.lru_cache(1024)
def _loops_of(program: Program) -> dict[int, int]:
    """From the head of each to its last instruction."""
    numbered = enumerate(program.instructions)
    return {x.position: n for n, each in numbered for x in each.targets if x.position <= n}


def _sources(source: Any) -> list[Any]:
    if type(source) is iteration.Zipped:
        return [x for each in source.sources for x in _sources(each)]
    return [source.entries if type(source) is iteration.Listing else source]


class Head:
    """`template` never runs. It is what the groups that arrive are compared with."""

    def __init__(self, meeting: Meeting, template: Group, slots: dict[int, Slot]) -> None:
        self.meeting, self.template = meeting, template
        # By the ids of the template's leaves, which `leaves` keeps alive.
        self.slots = slots
        self.leaves: list[Any] = []
        self.counters: set[Value] = set()
        # The groups that have arrived, each with the head from whose body it came.
        self.arrivals: list[tuple[Group, Head | None]] = []
        self.exits: list[Group] = []
        # The time and the size of the graph when its body began.
        self.start = self.size = 0


class Loops(Joins):
    # By id, each list with the site at which it was made.
    sites: dict[int, tuple[list[Any], Hashable]]
    matched: Head

    def run(self, program: Program, group: Group) -> list[Group]:
        end = len(program.instructions) - 1
        if not (groups := self._region(program, [group], -1, end - 1)[1]):
            raise Gone
        return self.meet(program, groups) if len(groups) > 1 else groups

    def advance(self, program: Program, group: Group, stops: set[int], limit: int) -> list[Group]:
        try:
            return super().advance(program, group, stops, limit)
        except Gone:
            return []

    def count(self, group: Group, steps: int) -> None:
        self.budget.spend(steps)

    def _region(
        self, program: Program, groups: list[Group], head: int, last: int
    ) -> tuple[list[Group], list[Group]]:
        """Run until each group is back at the head, or beyond the last instruction."""
        waiting, loops = {groups[0].position: groups}, _loops_of(program)
        back: list[Group] = []
        beyond: list[Group] = []
        while waiting:
            groups = waiting.pop(position := min(waiting))
            if position > last:
                beyond += groups
                continue
            groups = self.meet(program, groups) if len(groups) > 1 else groups
            if self.ledger.size > self.limits.size:
                self.stack[-1].group = groups[0]
                self.decline("the function is too long once its loops and calls are unrolled")
            if position in loops and position != head:
                arrived = self._loop(program, groups, loops[position])
            else:
                stops = program.junctions if len(groups) == 1 else program.statements
                arrived = [x for group in groups for x in self.advance(program, group, stops, 0)]
            for group in arrived:
                (back if group.position <= head else waiting.setdefault(group.position, [])).append(
                    group
                )
        return self.meet(program, back) if len(back) > 1 else back, beyond

    def _loop(self, program: Program, entries: list[Group], last: int) -> list[Group]:
        self.stack[-1].group = entries[0]
        self.switch(entries[0].world)
        position, site = entries[0].position, self.site
        rounds, has_objects = self._rounds(program, entries[0])
        is_map = program is calls.program_for(nested.each_example)  # type: ignore[arg-type]
        is_long = (rounds is None or rounds >= _LONG) and not is_map
        if has_objects or site in self.lessons.unrolled:
            self.budget.loops.discard(site)
            return self._unroll(program, entries, last, [])
        rolled, size = Rolled(site, next(self.ledger.clock)), self.ledger.size
        self.loops.append(rolled)
        try:
            heads: list[Head] = []
            pending: list[tuple[Group, Head | None]] = []
            for entry in entries:
                pending += self._first_head(program, entry, None, heads, last)
            is_cheap = (
                rounds is not None
                and rounds <= _SHORT
                and (self.ledger.size - size) * rounds <= _CHEAP
            )
            if pending and not is_cheap and rounds != 1:
                rolled.is_repeated = True
                self.budget.loops.update([site] * is_long)
                self._settle_loop(program, heads, pending, last)
                self.has_loop |= is_long
                return [group for head in heads for group in head.exits]
        finally:
            self.loops.pop()
        back, exits = [group for group, _ in pending], [x for head in heads for x in head.exits]
        assert all(group.position == position for group in back)
        return self._unroll(program, back, last, exits)

    def _rounds(self, program: Program, group: Group) -> tuple[int | None, bool]:
        """How often a `for` runs at most, and whether it goes through other things than numbers."""
        instruction = program.instructions[group.position]
        if instruction.operation != "fetch":
            return None, False
        sources = _sources(group.registers[instruction.reads[0]])
        lengths = [len(x) for x in sources if type(x) in iteration.SEQUENCES]
        lengths += [self.array(x).shape[0] for x in sources if type(x) in TENSORS]
        listed = (x for source in sources if type(source) in (list, tuple) for x in source)
        return min(lengths, default=None), not all(map(kind_of, listed))

    def _unroll(
        self, program: Program, groups: list[Group], last: int, exits: list[Group]
    ) -> list[Group]:
        while groups:
            groups, beyond = self._region(program, groups, groups[0].position, last)
            exits += beyond
            if len(exits) > _MOST_EXITS:
                self.decline("a loop whose length depends on data would have to be unrolled")
        return exits

    def _fork(self, group: Group, blocks: Sequence[Block]) -> list[Group]:
        """The group itself lives on in a world of its own."""
        group.world, *others = self.copies(group.world, [group.world.emitter.block, *blocks])
        return [Group(world, group.registers.copy(), group.position) for world in others]

    def _first_head(
        self, program: Program, entry: Group, origin: Head | None, heads: list[Head], last: int
    ) -> list[tuple[Group, Head | None]]:
        """A head with no parameters, for a group of a new form."""
        self.stack[-1].group = entry
        meeting = Meeting(self, True)
        template, running = self._fork(entry, [meeting.block] * 2)
        heads.append(head := Head(meeting, template, {}))
        meeting.arrive(entry.world, {}, set())
        head.arrivals.append((entry, origin))
        return self._body(program, heads, running, last)

    def _body(
        self, program: Program, heads: list[Head], running: Group, last: int
    ) -> list[tuple[Group, Head | None]]:
        head, rolled = heads[-1], self.loops[-1]
        rolled.heads = [x.meeting.block for x in heads]
        rolled.counters = {x for each in heads for x in each.counters}
        running.world.known, head.start = {}, next(self.ledger.clock)
        head.size = self.ledger.size
        # The head's own block keeps its place, whatever becomes of this body.
        running.world.emitter.jump(Block())
        back, head.exits = self._region(program, [running], running.position, last)
        return [(group, head) for group in back]

    def _settle_loop(
        self,
        program: Program,
        heads: list[Head],
        pending: list[tuple[Group, Head | None]],
        last: int,
    ) -> None:
        unmatched: list[tuple[Group, Head | None]] = []
        for _ in range(_MOST_ATTEMPTS):
            while pending:
                edge, origin = arrival = pending.pop()
                head, match = self._match(program, heads, edge)
                if head is None or match is None:
                    unmatched.append(arrival)
                elif self._link(program, head, match):
                    head.arrivals.append(arrival)
                else:
                    break
            else:
                if not unmatched:
                    return
                edge, origin = unmatched.pop()
                self._look_for_growth(origin, edge)
                if len(heads) == _MOST_HEADS:
                    break
                pending = unmatched + self._first_head(program, edge, origin, heads, last)
                unmatched = []
                continue
            # What was staged from that head on has relied on too much.
            stale, heads[heads.index(head) :] = heads[heads.index(head) :], []
            pending += [arrival, *unmatched, *(x for each in stale for x in each.arrivals)]
            pending, unmatched = [x for x in pending if x[1] not in stale], []
            self.ledger.size = head.size
            wider, running = self._widen(program, head, match)
            heads.append(wider)
            pending += self._body(program, heads, running, last)
        learn(self.lessons.unrolled, self.loops[-1].site)

    def _match(
        self, program: Program, heads: list[Head], edge: Group
    ) -> tuple[Head | None, forms.Match | None]:
        self.stack[-1].group = edge
        for head in reversed(heads):
            self.budget.spend(2 * budget.GROUP)
            self.find_private(program, [head.template, edge])
            if (
                type(match := next(forms.match(self, program, [head.template, edge])))
                is forms.Match
            ):
                return head, match
        return None, None

    def _look_for_growth(self, origin: Head | None, edge: Group) -> None:
        """A list whose length changes from round to round has to be held in another way."""
        if origin is None:
            return
        worlds, lengths = (origin.template.world, edge.world), []
        changed = self.heap.differences([world.version for world in worlds])[1]
        lists = [part for part, _ in changed if type(part) is list and id(part) in self.sites]
        for world in worlds:
            self.switch(world)
            lengths.append(list(map(len, lists)))
        sites = {
            self.sites[id(x)][1] for x, before, after in zip(lists, *lengths) if before != after
        }
        if sites := {site for site in sites if not self.lessons.lists[site]}:
            self.lessons.lists.update(dict.fromkeys(sites, 1))
            raise Again

    def _rebuilt(self, program: Program, match: forms.Match, block: Block, leaf: Any) -> Group:
        (group,) = self._fork(match.groups[0], [block])
        self.switch(group.world)
        return match.rebuilt(group.world, leaf)

    def _live_besides(self, program: Program, match: forms.Match) -> set[Storage]:
        """The storages that are reached by other ways than the leaves that differ."""
        worlds = [group.world for group in match.groups]

        def leaf(values: Sequence[Any], place: Hashable) -> Any:
            return values[0] if self._stays(match, values) else None

        return self.live_storages(program, self._rebuilt(program, match, Block(), leaf), worlds)

    def _stays(self, match: forms.Match, values: Sequence[Any]) -> bool:
        head = self.matched
        return id(values[0]) not in head.slots and head.meeting.is_trivial(
            values, [x.world for x in match.groups]
        )

    def _link(self, program: Program, head: Head, match: forms.Match) -> bool:
        """Have a group jump to a head, if it fits."""
        self.matched, world, meeting = head, match.groups[1].world, head.meeting
        values: dict[Slot, Any] = {}
        for column in match.leaves:
            if self._stays(match, column.values):
                continue
            slot = head.slots.get(id(column.values[0]))
            if slot is None or not slot.takes(value := column.values[1], world):
                return False
            if slot in values and not meeting.is_trivial([values[slot], value], [world] * 2):
                return False
            values[slot] = value
        live = self._live_besides(program, match)
        differences = meeting.differences([head.template.world, world], live)
        if any(
            n not in meeting.cells.get(x, ()) for x, places in differences.items() for n in places
        ):
            return False
        if any(time > head.start > storage.born for time, storage in self.ledger.tracked):
            return False
        meeting.arrive(world, values, live)
        return True

    def _widen(self, program: Program, head: Head, match: forms.Match) -> tuple[Head, Group]:
        """A head that fits both groups, and a group that starts from it."""
        self.matched, worlds, meeting = head, [x.world for x in match.groups], Meeting(self, True)
        wider, slots, live = (
            Head(meeting, head.template, {}),
            {},
            self._live_besides(program, match),
        )
        for column in (x for x in match.leaves if not self._stays(match, x.values)):
            first, old = column.values[0], head.slots.get(id(column.values[0]))
            slot = meeting.add(column.values, worlds, column.place, old is None or not old.is_copy)
            slots[tuple(map(id, column.values))] = slot
            if slot.array is None and (
                self.lift(first).is_constant or self.lift(first) in head.counters
            ):
                wider.counters.update(slot.params)
        differences = meeting.differences(worlds, live)
        for storage, cells in head.meeting.cells.items():
            differences[storage] = sorted({*cells, *differences.get(storage, ())})
        contents = meeting.add_cells(worlds[0], differences, live | differences.keys())

        def leaf(values: Sequence[Any], place: Hashable) -> Any:
            if (slot := slots.get(tuple(map(id, values)))) is None:
                return values[0]
            wider.leaves.append(instance := slot.instance())
            if wider.template is head.template:
                wider.slots[id(instance)] = slot
            return instance

        # Each gets leaves of its own, so that one that comes back as it was still shows as a leaf.
        wider.template = self._rebuilt(program, match, meeting.block, leaf)
        running = self._rebuilt(program, match, meeting.block, leaf)
        for group in wider.template, running:
            group.world.emitter.contents = dict(contents)
        return wider, running
