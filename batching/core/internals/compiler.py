"""What torch.compile has to be told while it traces one of our levels."""

import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from batching.core.internals import native, patches

F = TypeVar("F", bound=Callable[..., object])

# Called when torch.compile has finished or given up a trace that opened a level.
after_tracing: list[Callable[[], None]] = []


def run_while_compiling(function: F) -> F:
    """Have torch.compile call a function as it traces, and take the result as a constant."""
    # torch.compiler.assume_constant_result sets the same mark, but takes a second to import.
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def break_graph(reason: str) -> NoReturn:
    """From code that runs while the compiler traces, and is not itself traced."""
    raise torch._dynamo.exc.Unsupported(reason)


def is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def has_failed(error: BaseException) -> bool:
    """Whether torch.compile raised this, and not the code that it was given."""
    errors = sys.modules.get("torch._dynamo.exc")
    return errors is not None and isinstance(error, errors.TorchDynamoException)


def _traced_nodes() -> list[torch.fx.Node]:
    translator: Any = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return list(translator.output.graph.nodes)


@run_while_compiling
def count_traced() -> int:
    return sum(node.op != "placeholder" for node in _traced_nodes())


@run_while_compiling
def is_in_transform() -> bool:
    return native.depth() > 0


def traced_calls(start: int) -> Iterator[tuple[Any, Any, Any]]:
    """Each call since `count_traced` gave this number, with fake tensors for its arguments."""
    for node in [node for node in _traced_nodes() if node.op != "placeholder"][start:]:
        func = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
        given: Any = torch.fx.map_arg(
            (node.args, node.kwargs), lambda x: x.meta.get("example_value")
        )
        yield func, given[0], given[1]


def before_level() -> None:
    """While torch.compile traces: level numbers are constants, and tracing really opens levels."""
    torch._dynamo.comptime.comptime(_prepare_trace)


def _prepare_trace(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource

    install_guard(GlobalStateSource().make_guard(GuardBuilder.FUNCTORCH_STACK_MATCH))
    graph = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    start, allowed = native.depth(), native.requires_grad_allowed()
    # A strict export copies each parameter as it meets it, with a call that a level forbids.
    native.allow_requires_grad(allowed or graph.export)
    undo = patches.show_gradients_to_compiler(break_graph)

    def clean_up() -> None:
        undo.close()
        native.allow_requires_grad(allowed)
        native.close_to(min(start, native.depth()))
        for hook in after_tracing:
            hook()

    graph.add_cleanup_hook(clean_up)


def leave_graph() -> None:
    """While torch.compile traces: have the caller run outside the graph."""
    torch._dynamo.graph_break()


@native.skipped_by_compiler
def callback() -> object:
    """What the torch.compile around this call has set, if there is one. It breaks a graph."""
    if torch.compiler.is_dynamo_compiling():
        leave_graph()
    found = torch._C._dynamo.eval_frame.get_eval_frame_callback()
    return _callback_of_wrapper() if found is False else found


@native.never_compiled
def _callback_of_wrapper() -> object:
    """The compiler has given up on a frame around this one, and shows no callback inside it."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals is vars(torch._dynamo.eval_frame) and "callback" in frame.f_locals:
            return frame.f_locals["callback"]
    return None
