"""`explain`: how a mapped function ran, and what would make it faster."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from batching.core.errors import Place
from batching.core.fallbacks import Event
from batching.core.levels import state
from batching.entry import shortcut
from batching.entry.transform import Mapped, plan_of

_STEPS = {
    "compiled": "the whole function ran as one kernel, with an example in each SIMD lane",
    "direct": "every example ran at once, with nothing to slow it down",
    "watched": "every example ran at once, after a run that showed what they need",
    "rejoined": "the examples parted at branches and met again after them, in one run",
    "split": "the examples ran in groups that take the same path",
    "loop": "examples ran one at a time",
}
_HEADINGS = {
    "uncompiled": "not compiled",
    "left": "left the kernel",
    "watched": "run again",
    "rejoined": "rejoined",
    "few": "small batch",
    "split": "split",
    "loop": "fallback, the function is looped",
    "operator": "fallback, one operator is looped",
}


@dataclass(frozen=True)
class Finding:
    """A reason for a slower way. `kind` is a step, operator, few, uncompiled or left."""

    kind: str
    function: str
    cause: str
    cure: str
    place: Place | None
    count: int


@dataclass(frozen=True, repr=False)
class Report:
    """`step` is the slowest that was needed: compiled, direct, watched, rejoined, split or loop."""

    function: str
    step: str
    # The number of examples in each vectorised run, abandoned ones included.
    runs: list[int]
    findings: list[Finding]

    def __repr__(self) -> str:
        meaning = _STEPS[self.step]
        if self.step == "direct" and (self.findings or len(self.runs) > 1):
            meaning = "the function ran as it is written"
        lines = [f"{self.function}: {self.step} ({meaning})."]
        if self.runs:
            count, least, most = len(self.runs), min(self.runs), max(self.runs)
            sizes = f"{most}" if least == most else f"{least} to {most}"
            lines.append(f"{count} vectorised run{'s' * (count > 1)} of {sizes} examples.")
        for finding in self.findings:
            times = f", {finding.count} times" if finding.count > 1 else ""
            inner = f", in {finding.function}" if finding.function != self.function else ""
            lines += ["", f"{_HEADINGS[finding.kind]}{times}{inner}: {finding.cause}"]
            if finding.place is not None:
                lines += [f"  at {finding.place}", f"    {finding.place.source()}".rstrip()]
            if finding.cure:
                lines.append(f"  To go faster: {finding.cure}")
        return "\n".join(lines)


def explain(mapped_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Call a mapped function once, and report each step, split and fallback with its cause.

    Fallbacks are reported here whatever the function's `fallback` option says.

    >>> import torch
    >>> from batching import explain, vmap
    >>> report = explain(vmap(lambda x: x if x > 0 else -x), torch.tensor([1.0, -2.0]))
    >>> report.step, report.findings[0].cause
    ('rejoined', 'Python asks a mapped tensor for a bool')
    """
    plan, args = plan_of("explain", mapped_function, args)
    events: list[Event] = []
    outer = state.events
    try:
        state.events = events
        if isinstance(getattr(mapped_function, "__func__", mapped_function), Mapped):
            # With a plan of its own, it finds again what earlier calls have learned.
            shortcut.call(plan.blank(), args, kwargs)
        else:
            mapped_function(*args, **kwargs)
    finally:
        state.events = outer
    name = plan.options.name
    counts = Counter(event[:5] for event in events if event.kind not in ("run", "compiled"))
    findings = [Finding(*key, count) for key, count in counts.items()]  # type: ignore[call-arg]
    kinds = {finding.kind for finding in findings}
    step = next(
        (kind for kind in ("loop", "split", "rejoined", "watched") if kind in kinds), "direct"
    )
    if any(event.kind == "compiled" and event.function == name for event in events):
        step = "compiled"
    runs = [
        event.examples
        for event in events
        if event.kind in ("run", "compiled") and event.function == name
    ]
    return Report(name, step, runs, findings)
