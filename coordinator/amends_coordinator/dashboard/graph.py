"""Lays a plan's steps out from left to right, in the order in which they may run."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from amends.v1 import transaction_pb2 as pb

MAX_STEPS = 60
BOX_WIDTH, BOX_HEIGHT = 200, 60
_COLUMN, _ROW, _MARGIN = BOX_WIDTH + 44, BOX_HEIGHT + 16, 4
_STAGES = (pb.STEP_KIND_COMPENSABLE, pb.STEP_KIND_PIVOT, pb.STEP_KIND_RETRIABLE)


class Box(NamedTuple):
    step: pb.StepStatus
    x: int
    y: int


class Drawing(NamedTuple):
    width: int
    height: int
    boxes: list[Box]
    # SVG paths.
    arrows: list[str]


def predecessors(steps: Sequence[pb.StepStatus]) -> dict[str, list[str]]:
    """What each step waits for: those it names, or else the end of the stage before its own."""
    kinds = {step.name: step.kind for step in steps}
    follows = {step.name: [n for n in step.after if kinds[n] == step.kind] for step in steps}
    followed = {name for names in follows.values() for name in names}
    last_ones: list[str] = []
    for kind in _STAGES:
        stage = [name for name in kinds if kinds[name] == kind]
        for name in stage:
            follows[name] = follows[name] or last_ones
        last_ones = [name for name in stage if name not in followed] or last_ones
    return follows


def draw(steps: Sequence[pb.StepStatus]) -> Drawing | None:
    """None where a drawing would be too large to read."""
    if not 0 < len(steps) <= MAX_STEPS:
        return None
    follows = _without_shortcuts(predecessors(steps))
    forward = [step for step in steps if step.kind != pb.STEP_KIND_ON_ABORT]
    boxes = _place(forward, follows, _MARGIN)
    below = max((box.y + _ROW for box in boxes), default=_MARGIN)
    boxes += _place([step for step in steps if step.kind == pb.STEP_KIND_ON_ABORT], follows, below)
    by_name = {box.step.name: box for box in boxes}
    return Drawing(
        width=max(box.x for box in boxes) + BOX_WIDTH + _MARGIN,
        height=max(box.y for box in boxes) + BOX_HEIGHT + _MARGIN,
        boxes=boxes,
        arrows=[_arrow(by_name[name], box) for box in boxes for name in follows[box.step.name]],
    )


def _without_shortcuts(follows: dict[str, list[str]]) -> dict[str, list[str]]:
    """Where C follows B and B follows A, an arrow from A to C says nothing."""
    ancestors: dict[str, set[str]] = {}
    direct = {}
    for name, earlier in follows.items():
        implied = {ancestor for each in earlier for ancestor in ancestors[each]}
        ancestors[name] = implied.union(earlier)
        direct[name] = [each for each in earlier if each not in implied]
    return direct


def _place(steps: list[pb.StepStatus], follows: dict[str, list[str]], top: int) -> list[Box]:
    columns: dict[str, int] = {}
    for step in steps:
        columns[step.name] = max((columns[name] + 1 for name in follows[step.name]), default=0)
    sizes = Counter(columns.values())
    tallest = max(sizes.values(), default=0)
    filled: Counter[int] = Counter()
    boxes = []
    for step in steps:
        column = columns[step.name]
        centring = (tallest - sizes[column]) * _ROW // 2
        boxes.append(Box(step, _MARGIN + column * _COLUMN, top + centring + filled[column] * _ROW))
        filled[column] += 1
    return boxes


def _arrow(source: Box, target: Box) -> str:
    start, end = source.x + BOX_WIDTH, target.x - 2
    start_y, end_y = source.y + BOX_HEIGHT // 2, target.y + BOX_HEIGHT // 2
    # Straight as far as the last gap, where it bends.
    bend = target.x - (_COLUMN - BOX_WIDTH)
    middle = (bend + end) // 2 - 4
    return (
        f"M{start},{start_y} H{bend} C{middle},{start_y} {middle},{end_y} {end - 8},{end_y} H{end}"
    )
