import json
import random
import warnings

import pytest

from mopd.tasks import TASKS, answers, countdown, graph_color, labels

COUNTDOWN = {"domain": "countdown", "numbers": [3, 3, 8, 8], "target": 24}
PATH = {"vertices": [0, 1, 2], "edges": [[0, 1], [1, 2]], "num_colors": 3, "color_options": [1, 2, 3]}
GRAPH = {"domain": "graph_color", "puzzle": PATH}
SOLVED = {"countdown": (COUNTDOWN, "8/(3-8/3)"), "graph_color": (GRAPH, '{"0": 1, "1": 2, "2": 1}')}


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (" 1+2\n", "1+2"),
        ("I think <answer>\n1+2 </answer> is right", "1+2"),
        ("<answer>1</answer><answer>1</answer>", None),
        ("<answer><answer>1</answer>", None),
        ("<answer>1", None),
        ("1</answer>", None),
        ("</answer>1<answer>", None),
    ],
)
def test_the_answer_is_the_one_block_or_the_whole_text(response, answer):
    assert answers.extract(response) == answer


@pytest.mark.parametrize("task", SOLVED)
def test_a_solution_scores_once_bare_or_in_one_block(task):
    label, solution = SOLVED[task]
    block = f"<answer>{solution}</answer>"
    for grade in (TASKS[task](label), TASKS[task](json.dumps(label))):
        assert [grade(solution), grade(f"So: {block}."), grade(block * 2), grade(f"So: {solution}")] == [1, 1, 0, 0]
        assert [grade(f"<think>{block} but wait"), grade(f"<think><answer>no</answer></think>{block}")] == [0, 1]


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ("1 + 2 * 3", 1),
        ("((3*2))\n+\t1", 1),
        ("1+2*3".replace("+", " " * 251 + "+"), 1),
        ("1+2*3".replace("+", " " * 252 + "+"), 0),
        ("(1+2)*3", 0),
        ("7", 0),
        ("1+2*3*1", 0),
        ("1+3+3", 0),
        ("+1+2*3", 0),
        ("1--2*3", 0),
        ("2**3-1", 0),
        ("2*3+1.0", 0),
        ("2*3+0x1", 0),
        ("2*3+01", 0),
        ("2*3+True", 0),
        ("2*3+1=7", 0),
        ("2*3+1 # done", 0),
        ("2(3)+1", 0),
        ("(2*3+1", 0),
        ("2*3+\N{ARABIC-INDIC DIGIT ONE}", 0),
    ],
)
def test_countdown_rules(answer, score):
    assert countdown.grader({"numbers": [1, 2, 3], "target": 7})(answer) == score


def test_countdown_divides_exactly():
    grade = countdown.grader({"numbers": [7, 2, 2], "target": 6})
    assert [grade("7//2*2"), grade("7/2*2"), grade("7/(2-2)"), grade("7-2/2")] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ('{"2": 3, "0": 1, "1": 2}', 1),
        ('{"0": 1, "1": 1, "2": 2}', 0),
        ('{"0": 1, "1": 2}', 0),
        ('{"0": 1, "1": 2, "2": 1, "3": 1}', 0),
        ('{"0": 1, "0": 1, "1": 2, "2": 1}', 0),
        ('{"00": 1, "1": 2, "2": 1}', 0),
        ('{"0": 4, "1": 2, "2": 1}', 0),
        ('{"0": true, "1": 2, "2": 1}', 0),
        ('{"0": 1.0, "1": 2, "2": 1}', 0),
        ('{"0": "1", "1": 2, "2": 1}', 0),
        ('{"0": [1], "1": 2, "2": NaN}', 0),
        ('[["0", 1], ["1", 2], ["2", 1]]', 0),
        ("{0: 1, 1: 2, 2: 1}", 0),
        pytest.param('{"0":1,"1":2,"2":1' + " " * 4077 + "}", 1, id="longest"),
        pytest.param('{"0":1,"1":2,"2":1' + " " * 4078 + "}", 0, id="too long"),
    ],
)
def test_graph_color_rules(answer, score):
    assert graph_color.grader(GRAPH)(answer) == score


@pytest.mark.parametrize("task", SOLVED)
def test_nonsense_scores_zero_without_an_error_or_a_warning(task):
    rng = random.Random(0)
    texts = ["", "()", "\0", "\ud800", "(" * 256, "(" * 127 + "1" + ")" * 127, "-" * 255 + "1", "9**9**9**9", "1/0"]
    texts += ["[" * 4096, '{"0":' * 800, "9" * 256, "9" * 4096, "9" * 100_000, "1e999", "null"]
    texts += ["".join(rng.choices('019+-*/() {}[]":,', k=rng.randint(1, 12))) for _ in range(3000)]
    grade = TASKS[task](SOLVED[task][0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert {grade(text) for text in texts} == {0.0}
    assert not caught


@pytest.mark.parametrize(
    ("task", "label", "message"),
    [
        ("countdown", "{", "not valid JSON"),
        ("countdown", None, "must be a JSON object"),
        ("countdown", GRAPH, "domain is 'graph_color'"),
        ("countdown", {"numbers": [], "target": 1}, "'numbers'"),
        ("countdown", {"numbers": [1, True], "target": 1}, "'numbers'"),
        ("countdown", {"numbers": [1, -2], "target": 1}, "'numbers'"),
        ("countdown", {"numbers": [1, 2], "target": "3"}, "'target'"),
        ("graph_color", COUNTDOWN, "domain is 'countdown'"),
        ("graph_color", PATH, "'puzzle'"),
        ("graph_color", {"puzzle": {**PATH, "vertices": [0, 1, 2, 2]}}, "'vertices'"),
        ("graph_color", {"puzzle": {**PATH, "color_options": []}}, "'color_options'"),
        ("graph_color", {"puzzle": {**PATH, "edges": [[0, 3]]}}, "'edges'"),
        ("graph_color", {"puzzle": {**PATH, "edges": [[0, 0]]}}, "'edges'"),
        ("graph_color", {"puzzle": {**PATH, "edges": [[0, 1, 2]]}}, "'edges'"),
    ],
)
def test_a_label_that_is_no_puzzle_of_the_task_is_refused(task, label, message):
    with pytest.raises(ValueError, match=message):
        TASKS[task](label)


def test_a_puzzle_id_ignores_the_order_of_the_numbers():
    assert labels.puzzle_id(COUNTDOWN) == labels.puzzle_id({**COUNTDOWN, "numbers": [8, 3, 8, 3]})
    assert labels.puzzle_id(COUNTDOWN) != labels.puzzle_id({**COUNTDOWN, "target": 22})


def test_small_countdown_puzzles_can_be_solved():
    for seed in range(50):
        label = countdown.generate(random.Random(seed), count=2, largest=9, targets=range(1, 20))
        a, b = sorted(label["numbers"], reverse=True)
        assert a <= 9 and 1 <= label["target"] < 20
        assert any(countdown.grader(label)(f"{a}{symbol}{b}") for symbol in "+-*/")


def test_first_fit_solves_small_graphs():
    for seed in range(50):
        label = graph_color.generate(random.Random(seed), size=6, edge_probability=0.5)
        coloring = graph_color.first_fit(label["puzzle"])
        assert len(coloring) == 6
        assert graph_color.grader(label)(json.dumps(coloring)) == 1
