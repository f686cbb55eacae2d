"""A run whose examples are not the user's. It reports no fallback and keeps no random draw."""

import copy

from batching.core.draws import Draws
from batching.core.levels import Retry, state
from batching.core.values.inputs import Batch
from batching.core.values.selections import Selection
from batching.schedule import runner
from batching.schedule.plan import Plan
from batching.schedule.runner import Outcome

# A made-up example may never leave a `while` loop.
MOST_QUESTIONS = 1000


def lenient(plan: Plan) -> Plan:
    options = copy.copy(plan.options)
    options.fallback = "allow"
    result = Plan(options, plan.rejoin)
    result.needs, result.is_plain = plan.needs, False
    return result


def run(plan: Plan, batch: Batch, selection: Selection) -> Outcome:
    """The outcome of the first run that is no `Retry`."""
    events = state.events
    while True:
        level = runner.new_level(plan, selection.size)
        level.run.most_questions = MOST_QUESTIONS
        level.draws = draws = Draws()
        try:
            state.events = None
            outcome = runner.run(plan, batch, selection, level)
        finally:
            state.events = events
            draws.rewind()
        if not (isinstance(outcome, Retry) and outcome.need is not None and plan.learn(outcome)):
            return outcome
