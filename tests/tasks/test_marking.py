"""Graders mark the answer, and only the answer."""

import random
import re

import pytest

from mopd.tasks import TASKS, choice


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        (
            r"1.6 \times 10^{-19}",
            ["1.6e-19", r"16 \cdot 10^{-20}", r"q = 1.60 \times 10^{-19} \text{ C}"],
            [r"4.8 \times 10^{-19}", r"16 \cdot 10^{-21}", "0"],
        ),
        ("0.0000002", ["2e-7", r"\frac{1}{5000000}"], ["0.0000004", r"4 \times 10^{-7}", "0"]),
        (r"6.02 \times 10^{23}", [r"602 \times 10^{21}"], [r"603 \times 10^{21}"]),
        (r"\frac{1}{2^{99}}", ["2^{-99}"], ["2^{-98}"]),
        (r"\frac{1}{3}", ["0.333333"], ["0.33"]),
        ("(1, 0.0000002)", [r"(1, 2 \cdot 10^{-7})"], [r"(1, 3 \cdot 10^{-7})"]),
        ("3, 5, and 8", ["3, 5, 8", r"8, 5 \text{ and } 3"], ["8", "3, 5"]),
        ("x = 3 or x = 5", ["3, 5"], ["5"]),
        ("2 hours 30 minutes", [r"2 \text{ hours and } 30 \text{ minutes}"], ["30", "3 h 30 min"]),
        ("4:30", ["04:30", r"4\!:\!30 \text{ p.m.}"], ["2:15", r"\frac{2}{15}", "4", "2:15, 4:30"]),
        (r"\text{4:30 p.m.}", ["4:30 PM", "4:30"], ["4:30 AM"]),
        ("1:2:3", ["2 : 4 : 6"], ["1:3:2", "1:6"]),
        ("3:2", ["6:4", r"\frac{3}{2}"], ["2:3"]),
        ("2024-01-02", [], ["2024-02-01", "2021"]),
        ("5 million", [r"5 \text{ million}"], [r"5 \text{ billion}"]),
        ("7", [r"\approx 7"], [r"\text{not } \ne ?", r"\approx 8"]),
        ("5:12", [r"\frac{5}{12}", r"\dfrac{5}{12}", "5/12"], [r"\frac{12}{5}", r"\frac{5}{13}"]),
        ("(e-1)^2", ["e^2-2e+1"], ["e^2-20"]),
        ("12.100000000000001", ["12.1", r"\frac{121}{10}"], ["12.100001", "12"]),
        ("0.7999999999999999", ["0.8"], ["0.79"]),
    ],
)
def test_math_reads_the_whole_value_in_the_box(label, right, wrong):
    grade = TASKS["math"](label)
    scores = {text: grade(rf"From 7 we get \boxed{{{text}}}.") for text in [label, *right, *wrong]}
    assert scores == dict.fromkeys([label, *right], 1) | dict.fromkeys(wrong, 0)


def test_math_reads_a_time_or_a_list_that_is_not_in_a_box():
    assert [TASKS["math"]("4:30")(f"They leave at 1:00 and meet at {time}.") for time in ("4:30", "4:45")] == [1, 0]
    assert [TASKS["math"]("3, 5, and 8")(text) for text in ("3, 5, and 8", "8", "1, 2, and 8")] == [1, 0, 0]


def test_only_a_closing_sentence_that_states_a_value_overrules_the_box():
    endings = ("above. I hope this helps!", "18 dollars for 3 days, and I hope so.", "$19$. I hope", "9. I hope")
    assert [TASKS["math"]("18")(rf"\boxed{{18}} The final answer is {end}") for end in endings] == [1, 1, 0, 0]


# Each # is a number from 2 to 59, and each @ is a digit.
FORMS = [
    *("#", "-#.@", "0.000000@", "#.@@@@@@@", "@@@@@@@@@@@@@@@@@@", "@,@@@,@@@", "@.@e-#", r"@.@ \times 10^{-#}"),
    *(r"@.@ \times 10^{#}", r"\frac{#}{#}", "#/#", r"#\sqrt{#}", r"\frac{1}{@^{#}}", r"#\pi", "# + #i", r"#\%"),
    *(r"\$#.@@", r"#^\circ", "#, #, and #", "# or #", "@, @, @, @", "(#, #)", r"\{#, #\}", r"[-#, \infty)"),
    *("@:@@", "@:3@ pm", "#:#:#", "x = #", "y = #x + #", r"x \le #", "@@_{#}", "20@@-0@-1@", "@.@.@", "Route #"),
    *("# apples and # pears", r"# \text{ cm}", r"\begin{pmatrix} # \\ 0.000000@ \end{pmatrix}", "between # and #"),
]


@pytest.mark.parametrize("form", FORMS)
def test_math_gives_1_to_any_label_in_a_box_and_0_once_its_value_is_changed(form):
    rng = random.Random(form)

    def draw(slot):
        return str(rng.randint(2, 59 if slot == "#" else 9))

    for _ in range(3):
        slots = re.split("([#@])", form)
        parts = [draw(slot) if place % 2 else slot for place, slot in enumerate(slots)]
        label, place = "".join(parts), rng.randrange(1, len(parts), 2)
        while "".join(parts) == label:
            parts[place] = draw(slots[place])
        grade, changed = TASKS["math"](label), "".join(parts)
        for response in (r"\boxed{%s}", r"Step 1 gives 12, so the answer is $\boxed{%s}$."):
            assert (grade(response % label), grade(response % changed)) == (1, 0), (label, changed)


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        *((f"Answer: D\n\\boxed{{{box}}}", "D") for box in ("F = ma", "E_k", "x", "n!", "C^2", r"V \cdot I", "12")),
        *((f"Answer: A\nNo: \\boxed{{{box}}}", "D") for box in ("D", "d", r"\textbf{(D)}\ 12", "D. Paris", "D: 4")),
        ("Answer: D\nThe answer is F = ma", "D"),
        (r"\boxed{F = ma}", None),
        ("F = ma", None),
        (r"\boxed{A} or \boxed{B}", None),
        (r"\boxed{B}, \boxed{B}", "B"),
        (r"\boxed{A, B}", None),
        ("_Answer:_ D", "D"),
        ("__Answer__: _D_", "D"),
        ("Choice: (C)", "C"),
        ("Answer - C", "C"),
        ("Answer: C\nOption: A is wrong", "C"),
        ("Answer: C = 12", "C"),
        ("Answer: D\nThe answer is E = 12", "D"),
        *((f"Answer: C{end}", "C") for end in ("</b>", " <br>", "<|end|>", "\n\n<why>", "\n> A quote", "\n===")),
        ("The answer is C => Paris", "C"),
        ("__Answer: C__", "C"),
        ("Answer: D\nThe answer is E < V", "D"),
        *((f"\\boxed{{{box}}}", "C") for box in (r"C\,", "C\n", r"C\ 12", "C 12", "C - Paris")),
        ("Answer: D\n\\boxed{E - V}", "D"),
        ("Answer: B\nA tempting but wrong choice: C", "B"),
    ],
)
def test_choice_takes_a_letter_only_where_it_stands_for_an_option(response, letter):
    assert choice.chosen(response) == letter
