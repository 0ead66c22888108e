"""How evenly hosts are loaded, and which placement or move evens them most. All of it takes linear time.

These spread load, so pass only the hosts that stay on. A host without CPU or memory capacity is left out.
"""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from powerd.cluster.columns import Floats, Ints, Mask
from powerd.placement.topsis import closeness

# Root mean square of CPU and of memory, then highest CPU and memory. All are minimised.
_WEIGHTS = np.array([-1.0, -5.0, -2.0, -10.0])
_TIE_DECIMALS = 12


class Moves(NamedTuple):
    """Candidate migrations, as columns. `source` and `target` index the hosts; `vm` only breaks ties."""

    vm: Ints
    source: Ints
    target: Ints
    cpu: Floats
    memory: Floats


class RankedMoves(NamedTuple):
    order: Ints
    """Indices of the candidates, best first."""
    imbalance: Floats
    """What each of those would leave."""


def balance_scores(
    cpu_used: ArrayLike,
    cpu_total: ArrayLike,
    memory_used: ArrayLike,
    memory_total: ArrayLike,
    cpu: float,
    memory: float,
) -> Floats:
    """One TOPSIS score in 0..1 a host, for starting a VM there. A `cpu` of 0 means unlimited: all the host's cores.

    Scores are relative, and say nothing of whether the VM fits. A host that is left out scores 0.
    """
    if not (0 <= cpu < np.inf and 0 <= memory < np.inf):
        raise ValueError("the CPU and memory to place must be finite and not negative")
    table, counted = _loads(cpu_used, cpu_total, memory_used, memory_total)
    scores = np.zeros(len(counted))
    if hosts := table.shape[1]:
        # The table becomes the criteria in place. With many hosts, fresh memory costs more than the arithmetic.
        load, total = table[:2], table[2:]
        squares, highest = np.einsum("ij,ij->i", load, load)[:, None], load.max(axis=1, keepdims=True)
        added = np.array([[cpu], [memory]]) / total
        if cpu == 0:
            added[0] = 1.0
        after = np.add(load, added, out=total)
        load += after
        load *= added
        load += squares
        np.maximum(after, highest, out=after)
        scores[counted] = _score(table, hosts)
    return scores


def imbalance(cpu_used: ArrayLike, cpu_total: ArrayLike, memory_used: ArrayLike, memory_total: ArrayLike) -> float:
    """0 when all hosts are equally loaded, 1 when one carries everything. It ignores how high the load is."""
    load = _loads(cpu_used, cpu_total, memory_used, memory_total)[0][:2].mean(axis=0)
    return float(_imbalance(load.var(), load.mean(), len(load))) if len(load) > 1 else 0.0


def rank_moves(
    cpu_used: ArrayLike,
    cpu_total: ArrayLike,
    memory_used: ArrayLike,
    memory_total: ArrayLike,
    moves: Moves,
    method: Literal["brute-force", "topsis"] = "brute-force",
    limit: int | None = None,
) -> RankedMoves:
    """The best moves by the imbalance that they leave, or by TOPSIS. Ties go by VM, source and target."""
    table, counted = _loads(cpu_used, cpu_total, memory_used, memory_total)
    load, total = table[:2], table[2:]
    ends = np.concatenate([moves.source, moves.target])
    if ((ends < 0) | (ends >= len(counted))).any() or (moves.source == moves.target).any():
        raise ValueError("a move must be between two of the given hosts")
    kept = np.flatnonzero(counted[moves.source] & counted[moves.target])
    if not len(kept):
        return RankedMoves(kept, np.zeros(0))
    position = np.cumsum(counted) - 1
    source, target = position[moves.source[kept]], position[moves.target[kept]]
    size = np.array([moves.cpu[kept], moves.memory[kept]])
    shift = _Shift(source, target, np.minimum(size / total[:, source], load[:, source]), size / total[:, target])
    left = _imbalance_after(load, shift)
    cost = -_scores_after(load, shift) if method == "topsis" else left
    cost = cost.round(_TIE_DECIMALS)
    near = np.arange(len(cost))
    if limit is not None and 0 < limit < len(cost):
        near = np.flatnonzero(cost <= np.partition(cost, limit - 1)[limit - 1])
    best = near[np.lexsort((target[near], source[near], moves.vm[kept[near]], cost[near]))][:limit]
    return RankedMoves(kept[best], left[best])


class _Shift(NamedTuple):
    """What each move takes from its source and adds to its target, as shares: a row for CPU and one for memory."""

    source: Ints
    target: Ints
    taken: Floats
    added: Floats

    def change_in_squares(self, values: Floats) -> Floats:
        gained = self.added * (2 * values[..., self.target] + self.added)
        return gained - self.taken * (2 * values[..., self.source] - self.taken)


def _imbalance_after(load: Floats, shift: _Shift) -> Floats:
    hosts, overall = load.shape[1], load.mean(axis=0)
    shift = shift._replace(taken=shift.taken.mean(axis=0), added=shift.added.mean(axis=0))
    # Sums about the present mean lose far less to rounding than raw ones.
    gaps, drift = overall - overall.mean(), (shift.added - shift.taken) / hosts
    variance = ((gaps * gaps).sum() + shift.change_in_squares(gaps)) / hosts - drift * drift
    return _imbalance(variance, overall.mean() + drift, hosts)


def _scores_after(load: Floats, shift: _Shift) -> Floats:
    squares = (load * load).sum(axis=1, keepdims=True) + shift.change_in_squares(load)
    second, first = np.partition(load, -2, axis=1)[:, -2:].T[:, :, None]
    at_source = load[:, shift.source]
    highest = np.maximum(np.where(at_source == first, second, first), at_source - shift.taken)
    highest = np.maximum(highest, load[:, shift.target] + shift.added)
    return _score(np.concatenate([np.maximum(squares, 0.0), highest]), load.shape[1])


def _score(criteria: Floats, hosts: int) -> Floats:
    """From the sums of squared CPU and memory loads, then the highest of each. It overwrites them."""
    squares = criteria[:2]
    squares /= hosts
    np.sqrt(squares, out=squares)
    criteria += 1  # keeps tiny loads from looking far apart once they are normalised
    return closeness(criteria, _WEIGHTS)


def _imbalance(variance: Floats | np.float64, mean: Floats | np.float64, hosts: int) -> Floats:
    return np.minimum(np.sqrt(np.maximum(variance, 0.0) / (hosts - 1)) / np.where(mean > 0, mean, np.inf), 1.0)


def _loads(
    cpu_used: ArrayLike, cpu_total: ArrayLike, memory_used: ArrayLike, memory_total: ArrayLike
) -> tuple[Floats, Mask]:
    """Rows of CPU load, memory load, CPU capacity and memory capacity for the hosts that count; and which those are."""
    try:
        columns = np.array([cpu_used, memory_used, cpu_total, memory_total], np.float64).reshape(4, -1)
    except ValueError:
        raise ValueError("use and capacity must be lists of numbers, with one entry for each host") from None
    counted = np.isfinite(columns.sum(axis=0)) & (np.minimum(columns[2], columns[3]) > 0)
    if not counted.all():
        columns = columns.compress(counted, axis=1)
    used = np.maximum(columns[:2], 0.0, out=columns[:2])
    used /= columns[2:]
    return columns, counted
