"""A graph as text."""

from typing import Any

from batching.compiler.ir.flow import Flow
from batching.compiler.ir.graph import Block, Buffer, Graph
from batching.compiler.ir.values import Value


def show(graph: Graph) -> str:
    flow = Flow(graph)
    names: dict[object, str] = {block: f"b{n}" for n, block in enumerate(flow.order)}
    counts: dict[str, int] = {}

    def name(part: Any) -> str:
        if isinstance(part, Value) and part.is_constant:
            return repr(part.detail)
        if isinstance(part, int):
            return str(part)
        if isinstance(part, (tuple, list)):
            return ", ".join(map(name, part))
        if part not in names and not isinstance(part, str):
            kind = part.space.name if isinstance(part, Buffer) else type(part).__name__
            kind = "v" if isinstance(part, Value) else kind.lower()
            counts[kind] = counts.get(kind, -1) + 1
            names[part] = f"{kind}{counts[kind]}"
        return names.get(part, part)

    def operation(op: str, detail: object, args: tuple[Value, ...]) -> str:
        return f"{op}{'' if detail is None else f'[{name(detail)}]'} {name(args)}".rstrip()

    def heading(block: Block) -> str:
        params = ", ".join(f"{name(x)}: {x.type.label}" for x in block.params)
        return f"{name(block)}({params}):" + f"  # {block.note}" * bool(block.note)

    lines = []
    for block in flow.order:
        lines.append(heading(block))
        for value in flow.bodies[block]:
            if not value.is_constant:
                has_result = value.is_pure or value.op in ("load", "mark")
                result = f"{name(value)}: {value.type.label} = " if has_result else ""
                lines.append(f"    {result}{operation(value.op, value.detail, value.args)}")
        kind, args, targets, detail = block.exit
        lines.append(
            f"    {operation(kind, detail, args)}" + f" -> {name(targets)}" * bool(targets)
        )
    return "\n".join(lines)
