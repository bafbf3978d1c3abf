"""Graph colouring: give each vertex a colour so that no edge lies within one colour.

The generator makes the same draws as Reasoning Gym's, so a seed gives the same puzzle.
"""

import itertools
import json
import random
from collections.abc import Callable
from typing import Any

from mopd.tasks import answers, labels
from mopd.tasks.labels import Label

DOMAIN = "graph_color"
MAX_ANSWER_CHARS = 4096


def generate(rng: random.Random, size: int = 12, edge_probability: float = 0.2, num_colors: int = 3) -> Label:
    """A graph of `size` vertices that first-fit can colour."""
    while True:
        vertices = list(range(rng.randint(size, size)))  # Advances the generator as Reasoning Gym does.
        edges = [[a, b] for a, b in itertools.combinations(vertices, 2) if rng.random() < edge_probability]
        colors = list(range(1, num_colors + 1))
        puzzle = {"vertices": vertices, "edges": edges, "num_colors": num_colors, "color_options": colors}
        if first_fit(puzzle) is not None:
            return {"domain": DOMAIN, "puzzle": puzzle}


def first_fit(puzzle: dict[str, Any]) -> dict[int, int] | None:
    """Give each vertex in turn the first colour that its neighbours leave free. None if they leave none."""
    coloring: dict[int, int] = {}
    for vertex in puzzle["vertices"]:
        taken = {coloring.get(a if b == vertex else b) for a, b in puzzle["edges"] if vertex in (a, b)}
        free = [color for color in puzzle["color_options"] if color not in taken]
        if not free:
            return None
        coloring[vertex] = free[0]
    return coloring


def question(label: Label) -> str:
    """The wording for a generated puzzle, whose vertices count up from 0."""
    puzzle = label["puzzle"]
    colors = ", ".join(map(str, puzzle["color_options"]))
    edges = ", ".join(f"{a}-{b}" for a, b in puzzle["edges"]) or "none"
    return (
        f"Color the vertices 0 to {puzzle['vertices'][-1]} with the colors {colors} "
        f"so that no edge joins two of the same color.\nEdges: {edges}\n"
        'Answer with a JSON object that maps every vertex to its color, like {"0": 1, "1": 2, ...}.'
    )


def grader(label: object) -> Callable[[str], float]:
    puzzle = labels.parse(label, DOMAIN).get("puzzle")
    if not isinstance(puzzle, dict):
        raise ValueError("a graph_color label needs 'puzzle': an object with vertices, edges and color_options")
    vertices, edges = _distinct(puzzle, "vertices"), puzzle.get("edges")
    _distinct(puzzle, "color_options")
    if not _are_edges(edges, vertices):
        raise ValueError("a graph_color puzzle needs 'edges': a list of pairs of two of its vertices")
    return lambda response: float(_solves(answers.final(response), puzzle))


def _distinct(puzzle: dict[str, Any], key: str) -> set[int]:
    if labels.is_int_list(values := puzzle.get(key)) and 0 < len(found := set(values)) == len(values):
        return found
    raise ValueError(f"a graph_color puzzle needs '{key}': a list of one or more distinct integers")


def _are_edges(edges: Any, vertices: set[int]) -> bool:
    try:
        for a, b in edges:
            if type(a) is not int or type(b) is not int or a == b or a not in vertices or b not in vertices:
                return False
    except (TypeError, ValueError):  # It is not a list of pairs.
        return False
    return type(edges) is list


def _solves(answer: str | None, puzzle: dict[str, Any]) -> bool:
    if answer is None or len(answer) > MAX_ANSWER_CHARS:
        return False
    try:
        # Objects are read as tuples of pairs, because a dict would hide a repeated key.
        pairs = json.loads(answer, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return False
    if not isinstance(pairs, tuple) or sorted(key for key, _ in pairs) != sorted(map(str, puzzle["vertices"])):
        return False
    coloring = {int(key): color for key, color in pairs}
    if not all(labels.is_int(color) and color in puzzle["color_options"] for color in coloring.values()):
        return False
    return all(coloring[a] != coloring[b] for a, b in puzzle["edges"])
