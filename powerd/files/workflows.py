"""Reads a workflow file."""

from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from powerd.jobs.estimates import Linear, Power
from powerd.jobs.workflow import TaskEntry, Workflow
from powerd.settings.yaml_models import Document
from powerd.settings.yaml_tree import read_tree
from powerd.spelling import suggest

# Finding the nearest name is slow, and only the first few problems are shown.
_MOST_PROBLEMS = 11
_PARAMETERS = {Linear: "size", Power: "count"}


def read_workflow(path: Path) -> Workflow:
    """Raises BadInputError, which names the line."""
    document = Document(read_tree(path), path.absolute().parent)
    workflow = document.validate(Workflow)
    if workflow.heuristic not in (None, *workflow.heuristics):
        kind = "an urgent workflow" if workflow.urgent else "a workflow without `urgent`"
        document.complain(("heuristic",), f"{kind} takes one of {', '.join(workflow.heuristics)}")
    first_rows = {task.name: row for row, task in reversed(list(enumerate(workflow.tasks)))}
    problems = (
        (("tasks", row, key), problem)
        for row, task in enumerate(workflow.tasks)
        for key, problem in _problems(task, first_rows[task.name] == row, first_rows, workflow)
    )
    for location, problem in islice(problems, _MOST_PROBLEMS):
        document.complain(location, problem)
    document.raise_problems()
    return workflow if workflow.name else workflow.model_copy(update={"name": path.stem})


def _problems(task: TaskEntry, is_first: bool, names: Collection[str], workflow: Workflow) -> Iterator[tuple[str, str]]:
    if not is_first:
        yield "name", "an earlier task has this name"
    for name in task.after:
        if name not in names:
            hint = "write several as a list, such as [a, b]" if "," in name else suggest(name, names)
            yield "after", f"there is no task {name!r}; {hint}"
    needed = None
    if task.application in workflow.applications:
        needed = _PARAMETERS.get(type(workflow.applications[task.application].models[0]))
    elif task.application is not None:
        hint = suggest(task.application, workflow.applications)
        yield "application", f"{task.application!r} is not under applications; {hint}"
        return
    for parameter in _PARAMETERS.values():
        if parameter == needed and getattr(task, parameter) is None:
            yield parameter, f"is missing; the model of {task.application!r} needs it"
        elif parameter != needed and getattr(task, parameter) is not None:
            yield parameter, "is not used by this task's run time; linear models take a size, and power models a count"
