"""A run whose examples are not the user's. It reports no fallback and keeps no random draw."""

import copy

from batching.core.draws import Draws
from batching.core.levels import Level, state
from batching.core.values.inputs import Batch
from batching.core.values.outputs import Piece
from batching.core.values.selections import Selection
from batching.schedule import runner
from batching.schedule.plan import Plan

# A made-up example may never leave a `while` loop.
MOST_QUESTIONS = 1000


def lenient(plan: Plan) -> Plan:
    options = copy.copy(plan.options)
    options.fallback = "allow"
    result = Plan(options)
    result.watch, result.grad, result.sites = plan.watch, plan.grad, plan.sites
    result.is_plain = False
    return result


def run(plan: Plan, batch: Batch, selection: Selection) -> tuple[Piece | None, Level]:
    """The piece, unless the run needs a split or the loop, and the level of the last try."""
    events = state.events
    while True:
        level = runner.new_level(plan, selection.size)
        level.run.most_questions = MOST_QUESTIONS
        level.draws = draws = Draws()
        try:
            state.events = None
            piece = runner.run(plan, batch, selection, level)
        finally:
            state.events = events
            draws.rewind()
        if level.run.signal is None or not plan.learn(level.run.signal):
            return piece, level
