"""Which spans get a row, and under which: agent → generation → turn → tool call → sub-agent."""

from dataclasses import dataclass, field, replace
from itertools import groupby

from rejelly_nb.core.events.tree import Span
from rejelly_nb.render.limits import Limits

_WITHOUT_ROWS = ("promptAgent", "model:call", "tools:execute")
_FOLDING = ("agent", "runWith")
_SPANS_PER_ROW = 1.5  # roughly, since `_WITHOUT_ROWS` spans get no row
_LAST_FEW = 3
_ROWS_OF_A_CALL = 3  # agent, generation, turn
_ROWS_TO_A_FAILURE = 12
_MAX_DEPTH = 80  # each level takes several frames of Python's stack to draw


@dataclass(slots=True)
class Node:
    """A span and the rows under it. With no span, it stands for `skipped` rows."""

    span: Span | None
    children: list["Node"] = field(default_factory=list)
    skipped: int = 0
    rounds: list[Span] = field(default_factory=list)  # for a turn, the tool rounds that followed

    @property
    def spans(self) -> list[Span]:
        return [self.span, *self.rounds] if self.span else []


def folds(span: Span) -> bool:
    """Whether its row hides the rows under it. Other rows hide only their own contents."""
    return span.kind in _FOLDING


def outline(roots: list[Span], limits: Limits) -> list[Node]:
    """At most `limits.rows` rows. What failed or still runs is the last to be left out."""
    # A run that is one agent's call needs no row of its own.
    tops = [root.children[0] if len(root.children) == 1 else root for root in roots]
    return _share([Node(top) for top in tops], limits.rows, limits)


def _below(spans: list[Span]) -> list[Node]:
    nodes: list[Node] = []
    for child in (child for span in spans for child in span.children):
        last = nodes[-1] if nodes else None
        if child.kind == "tools:execute" and last and last.span and last.span.kind == "turn":
            last.rounds.append(child)
        elif child.kind in _WITHOUT_ROWS:
            nodes += _below([child])
        else:
            nodes.append(Node(child))
    return nodes


def _share(nodes: list[Node], room: int, limits: Limits, depth: int = 0) -> list[Node]:
    """Choose which of these siblings to show, and divide the rest of the room among them."""
    if depth == _MAX_DEPTH:
        room = 0
    if limits.only is not None:
        nodes = [node for node in nodes if any(span.id in limits.only for span in node.spans)]
    needs = [_rows_needed(node, limits) for node in nodes]
    ranked = sorted(range(len(nodes)), key=lambda index: _rank(nodes, index))
    chosen = ranked if sum(needs) <= room else _choose(nodes, needs, ranked, room)
    spare = room - len(chosen)
    by_need = sorted(chosen, key=lambda index: (not _failed_or_running(nodes[index]), needs[index]))
    for done, index in enumerate(by_need):
        node, fair = nodes[index], spare // (len(chosen) - done)
        if _is_unfolded_by_hand(node, limits):
            # It has room of its own, so that no other row moves or goes.
            unfiltered = replace(limits, only=None)
            node.children = _share(_below(node.spans), limits.rows, unfiltered, depth + 1)
        elif needs[index] > 1:
            given = min(spare, max(fair, _min_rows(node, needs[index]) - 1))
            node.children = _share(_below(node.spans), given, limits, depth + 1)
        spare -= _rows_under(node, limits)
    return _with_gaps(nodes, set(chosen), limits)


def _choose(nodes: list[Node], needs: list[int], ranked: list[int], room: int) -> list[int]:
    """Pick siblings by rank, leaving room under each: a few detailed rows beat many bare ones."""
    chosen = []
    for index in ranked:
        if room <= 0:
            break
        chosen.append(index)
        room -= _min_rows(nodes[index], needs[index])
    return chosen


def _min_rows(node: Node, need: int) -> int:
    return min(need, _ROWS_TO_A_FAILURE if _failed_or_running(node) else _ROWS_OF_A_CALL)


def _rows_needed(node: Node, limits: Limits) -> int:
    assert node.span
    if folds(node.span) and limits.opened is not None and not _starts_open(node.span, limits):
        return 1
    below = sum(span.size for span in node.spans) - 1
    return 1 + (below if below < 20 else int(below / _SPANS_PER_ROW))


def is_open(span: Span, limits: Limits) -> bool:
    return span.id in (limits.opened or ()) or (folds(span) and _starts_open(span, limits))


def _is_unfolded_by_hand(node: Node, limits: Limits) -> bool:
    span = node.spans[0]
    return span.id in (limits.opened or ()) and folds(span) and not _starts_open(span, limits)


def _starts_open(span: Span, limits: Limits) -> bool:
    if limits.only is not None:
        return any(child.id in limits.only for child in span.children)
    above = [other for other in span.lineage() if other.kind == "agent"]
    small = span.tree.roots[0].size <= 60
    return bool(span.failures) or (limits.one_run and (len(above) <= 1 or small))


def _failed_or_running(node: Node) -> bool:
    return any(span.failures or span.end is None for span in node.spans)


def _rank(nodes: list[Node], index: int) -> tuple[bool, bool, bool, int]:
    failed = any(span.failures for span in nodes[index].spans)
    at_an_end = index == 0 or index >= len(nodes) - _LAST_FEW
    return not failed, not _failed_or_running(nodes[index]), not at_an_end, index


def _rows_under(node: Node, limits: Limits) -> int:
    """How much of the shared room the rows under this one take."""
    if _is_unfolded_by_hand(node, limits):
        return 0
    return sum(1 + _rows_under(child, limits) for child in node.children if child.span)


def _with_gaps(nodes: list[Node], chosen: set[int], limits: Limits) -> list[Node]:
    shown: list[Node] = []
    for kept, indexes in groupby(range(len(nodes)), key=chosen.__contains__):
        if kept:
            shown += [nodes[index] for index in indexes]
        else:
            shown.append(Node(None, skipped=len(list(indexes))))
            limits.left_out = True
    return shown
