"""Finds a kernel's main loop."""

from collections import Counter
from collections.abc import Callable

from .instructions import Op


def steady_worth(op: Op) -> int:
    """Count loads and writes to LDS. Only the rare carry of a long sum stores whole chunks."""
    if op.kind == "load" and op.is_store and op.size == 16:
        return -2
    moves = op.kind == "load" or (op.kind == "lds" and op.is_store)
    return moves and not op.name.startswith("scratch")


class Flow:
    """A kernel's control flow, as a graph without its loop-closing edges."""

    def __init__(self, code: list[Op], worth: Callable[[Op], int] = steady_worth) -> None:
        self.worth = worth
        at = {op.address: op for op in code}
        self.code, self.edges = code, dict[Op, list[Op]]()
        for op, after in zip(code, [*code[1:], None], strict=True):
            falls = [after] if after and op.name not in ("s_branch", "s_endpgm") else []
            self.edges[op] = falls + ([at[op.target]] if op.target in at else [])
        self.back, self.order = set[tuple[Op, Op]](), list[Op]()
        stack, is_open = [(code[0], iter(self.edges[code[0]]))], {code[0]: True}
        while stack:
            node, child = stack[-1][0], next(stack[-1][1], None)
            if child is None:
                is_open[stack.pop()[0]] = False
                self.order.append(node)
            elif is_open.get(child):
                self.back.add((node, child))
            elif child not in is_open:
                is_open[child] = True
                stack.append((child, iter(self.edges[child])))
        self.order.reverse()

    def path(self, start: Op, ends: list[Op]) -> list[Op]:
        """Find the steady path to one of `ends`, if there is any.

        It has the most matrix work, then the most worth, and then the fewest instructions.
        So it skips masking and rescaling.
        """
        best: dict[Op, tuple[tuple[int, int, int], Op | None]] = {start: ((0, 0, 0), None)}
        for node in filter(best.__contains__, self.order):
            matrix, worth, length = best[node][0]
            rank = (matrix + node.cycles, worth + self.worth(node), length - 1)
            for child in self.edges[node]:
                if (node, child) not in self.back and (child not in best or rank > best[child][0]):
                    best[child] = (rank, node)
        end = max(filter(best.__contains__, ends), key=lambda op: best[op][0], default=None)
        path = []
        while end:
            path.append(end)
            end = best[end][1]
        return path[::-1]

    def inner_loops(self) -> list[list[Op]]:
        """A trip of each innermost loop that has matrix work, the busiest first."""
        heads = sorted({head for _, head in self.back}, key=lambda op: op.address)
        trips = [self.path(head, [a for a, b in self.back if b is head]) for head in heads]
        trips = [trip for trip in trips if matrix_cycles(trip)]
        inner = [a for a in trips if not any(b[0] in a[1:] for b in trips)]
        return sorted(inner, key=lambda trip: (-matrix_cycles(trip), len(trip)))

    def main_loops(self) -> list[list[Op]]:
        """One trip; or two, where each half of a block has its own copy of the loop."""
        inner = self.inner_loops()
        if len(inner) > 1:
            a, b = sorted(inner[:2], key=lambda trip: trip[0].address)
            work = [Counter(op.kind for op in trip) for trip in (a, b)]
            alike = all(work[0][k] == work[1][k] for k in ("matrix", "barrier", "lds"))
            if alike and not self.path(a[0], b[:1]) and not self.path(b[0], a[:1]):
                return [a, b]
        return inner[:1]

    def is_staggered(self, head: Op) -> bool:
        """Whether some waves pass an extra barrier before the loop, as in ping-pong schedules."""
        skips = {
            op: [x.kind for x in self.code[i + 1 : i + 9] if x.address < op.target]
            for i, op in enumerate(self.code)
            if op.target and "cbranch" in op.name
        }
        return any(
            len(kinds) < 8 and "barrier" in kinds and self.path(op, [head])
            for op, kinds in skips.items()
        )


def matrix_cycles(trip: list[Op]) -> int:
    """Add up the time that the matrix pipe is busy."""
    return sum(op.cycles for op in trip)
