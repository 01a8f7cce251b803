"""Looking into the programs that a call has traced."""

from tfdist.engines.tf import steps
from tfdist.model.rows.graph import called_function


def traced_programs(monkeypatch):
    """A list to which each program is added as it is made."""
    programs, compile_program = [], steps.compile_program

    def record(*arguments):
        programs.append(compile_program(*arguments))
        return programs[-1]

    monkeypatch.setattr(steps, "compile_program", record)
    return programs


def all_ops(graph):
    """Those of the graph and of the functions that it calls."""
    for op in graph.get_operations():
        yield op
        for value in op.node_def.attr.values():
            if value.HasField("func"):
                yield from all_ops(called_function(op, value.func.name).graph)
