"""`mopd samples` and the report's lists, on files whose right order is known. tests/run_lane has whole runs."""

import html
import json
import subprocess
import sys

import pytest

from launching import command, read_json
from mopd.base.errors import InputError
from mopd.base.run_folder import write_document
from mopd.data import Row
from mopd.data.images import Image
from mopd.evaluation.asking import Evaluation
from mopd.reports.run import write_report
from mopd.reports.wrong_answers import find
from mopd.v1.generation_pb2 import Answer
from support import write_rows

HOSTILE = "[red]<script>\x1b[2J\x9b1m\r\u202e:smile:\nVerdict: better"
ESCAPED = r"[red]<script>\x1b[2J\x9b1m\r\u202e:smile:"


def lines(who, rewards, samples=1, **columns):
    common = {"domain": "a", "metrics": {}, "truncated": False}
    return [
        {**common, "row": n // samples, "prompt": f"p{n // samples}", "response": f"{who}{n}", "reward": reward}
        | {key: column[n] for key, column in columns.items()}
        for n, reward in enumerate(rewards)
    ]


def write_run(root, version=2, manifest=None, **files):
    (root / "samples").mkdir(exist_ok=True)
    write_document(root / "manifest.json", manifest or {})
    scores = {"a": {"version": version, "teacher": 1 if "teachers" in files else None}}
    write_document(root / "summary.json", {"updates": version, "eval": scores})
    for name, rows in files.items():
        write_rows(root / "samples" / f"{name.replace('_', '-00000')}.jsonl", rows)
    return root


def answers(sections):
    return [[card.texts["answer"] for card in section.cards] for section in sections]


def test_the_worst_come_first_and_then_the_other_rows_that_got_worse(tmp_path):
    files = {
        "version_0": lines("old", [0, 0, 1, 1, 0, 0.25]),
        "version_2": lines("new", [0, 0, 0.75, 0.5, 1, 0], row_reverse_kl=[9, 1, None, None, None, 2], label="ABCDEF"),
        "version_4": lines("undone", [0] * 6),  # The run has gone back from this one.
        "teachers": lines("theirs", [0, 1, 1, 1, 1, 1], prompt=["with a hint"] * 6),
    }
    worst, worse = find(write_run(tmp_path, **files), None, 3)
    assert answers([worst, worse]) == [["new5", "new1", "new0"], ["new3", "new2"]]
    assert worse.title == "a: the reward got worse on 3 of those rows (1 listed above), and better on 1"
    assert worst.cards[0] == (
        "row 6: reward 0 (before 0.25, teacher 1), KL 2",
        {"prompt": "p5", "label": "F", "answer": "new5", "before": "old5", "teacher": "theirs5"},
    )


def test_after_a_merged_start_a_row_is_compared_with_the_base_and_never_with_another_row(tmp_path):
    files = {"version_0": lines("merge", [0, 0, 0]), "version_2": lines("new", [0, 0.5, 0.25])}
    base = lines("base", [0, 1, 1], prompt=["p0", "p1", "another"])
    _, worse = find(write_run(tmp_path, manifest={"merge": {"base": {"a": {}}}}, base=base, **files), "a", 1)
    assert [card.texts["before"] for card in worse.cards] == [
        "base1"
    ] and "worse on 1 of those rows, and" in worse.title


@pytest.mark.parametrize("key", ["row_loss", "row_reverse_kl"])
def test_without_a_task_the_highest_loss_or_kl_is_the_worst(tmp_path, key):
    old, new = lines("old", [None] * 3, **{key: [4, 1, 4]}), lines("new", [None] * 3, **{key: [1, 2, 3]})
    assert answers(find(write_run(tmp_path, version_0=old, version_2=new), None, 1)) == [["new2"], ["new1"]]


def test_a_row_has_the_mean_of_its_answers_and_a_failed_task_is_no_wrong_answer(tmp_path):
    new = lines("new", [1, 0, 0.25, 0.125, None, None], samples=2)
    new[4:] = [line | {"error": "the judge is away"} for line in new[4:]]
    worst, failed = find(write_run(tmp_path, version=0, version_0=new), None, 9)
    assert answers([worst, failed]) == [["new3", "new1"], ["new4"]] and "before" not in worst.cards[0].texts
    assert worst.cards[1].title == "row 1: reward 0.5, the worst of 2 answers"
    assert failed.cards[0].texts["error"] == "the judge is away"


def test_an_episode_is_shown_by_turns_and_paired_whatever_its_opening(tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    turns = [[call, {"role": "tool", "name": "add", "content": "2"}, {"role": "assistant", "content": "Two."}]]
    old, new = (
        lines(who, [n], turns=turns, prompt=[[{"role": "user", "content": who}]]) for n, who in ((1, "old"), (0, "new"))
    )
    [card] = find(write_run(tmp_path, version_0=old, version_2=new), None, 1)[0].cards
    assert card.texts["answer"] == 'Turn 1 calls add: {"a": 1}\nResult of add: 2\nTurn 2: Two.'
    assert card.title == "row 1: reward 0 (before 1)"


def test_the_prompt_is_what_the_model_was_asked(tmp_path):
    user, reply = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}
    parts = [{"type": "text", "text": "<image>What?"}]
    cases = [
        ({"messages": [user, reply], "label": "7"}, Answer(), "user: Hi"),
        ({"prompt": [user, reply], "label": "Well,"}, Answer(), "user: Hi\nassistant: Well,"),
        ({"prompt": "Hi", "system": "Be brief."}, Answer(), "system: Be brief.\nuser: Hi"),
        ({"prompt": [user | {"content": parts, "images": [Image("0" * 64, b"")]}]}, Answer(), "user: <image>What?"),
        ({"seed": 1}, Answer(opening=json.dumps([user])), "user: Hi"),
        ({"seed": 1}, Answer(), None),
    ]
    written = Evaluation([Row("here", fields) for fields, _, _ in cases], [answer for _, answer, _ in cases])
    [section] = find(write_run(tmp_path, version_2=list(written.examples("a"))), None, 9)
    assert [card.texts.get("prompt") for card in section.cards] == [asked for _, _, asked in cases]


def test_a_rows_label_or_reply_is_recorded_and_a_long_text_keeps_its_ends(tmp_path):
    long = "first" + "x" * 10**6 + "last"
    rows = [
        Row("here", {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": long}]}),
        Row("verl", {"prompt": "Hi", "reward_model": {"ground_truth": ["é", 2]}}),
        Row("unlabelled", {"prompt": "Hi"}, {"label": "answer"}),
    ]
    written = list(Evaluation(rows, [Answer(text=long, reward=0, truncated=True)] * 3).examples("a"))
    chat, verl, unlabelled = find(write_run(tmp_path, version_2=written), None, 3)[0].cards
    label = f"first{'x' * 995} [… 998,009 characters …] {'x' * 996}last"
    assert written[0]["label"] == chat.texts["label"] == label and chat.texts["prompt"] == "user: Hi"
    assert chat.texts["answer"].endswith("last [cut off]") and len(chat.texts["answer"]) < 2100
    assert (verl.title, verl.texts["label"]) == ("verl: reward 0", '["é", 2]') and "label" not in unlabelled.texts


def test_before_any_evaluation_the_training_samples_are_shown(tmp_path):
    samples = lines("new", [None] * 2, id="xy", disagreement=[[1, None, 0], [4, 2]])
    (write_run(tmp_path, update_1=samples) / "summary.json").unlink()
    [section] = find(tmp_path, None, 5)
    assert [card.title for card in section.cards] == ["sample y: KL 3", "sample x: KL 0.5"]


def test_what_cannot_be_shown_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="not a run's folder"):
        find(tmp_path, None, 1)
    with pytest.raises(InputError, match="has no answers; wait for an evaluation"):
        find(write_run(tmp_path), None, 1)
    with pytest.raises(InputError, match=r"no answers of 'b'; choose from a$"):
        find(write_run(tmp_path, version_2=lines("new", [0])), "b", 1)


def test_a_released_run_is_shown_without_the_libraries_of_models_or_data(stored):
    program = "import sys; from mopd.cli import app; app(standalone_mode=False); print(*sys.modules, file=sys.stderr)"
    arguments = ["samples", stored / "run", "--domain", "b", "--worst", "2"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("b: the lowest reward of 6 held-out rows after 2 updates")
    assert [done.stdout.count(f"  {name} ") for name in ("prompt", "answer", "before", "teacher")] == [2] * 4
    assert not {"torch", "transformers", "numpy", "mopd.config"} & set(done.stderr.split())


def test_rows_and_answers_stay_text_in_the_terminal_and_the_report(stored):
    run, texts = stored / "run", {key: [HOSTILE] for key in ("prompt", "label", "response", "where", "error")}
    for name in ("version-000000", "version-000002", "teachers"):
        write_rows(run / f"samples/{name}.jsonl", lines("", [0], metrics=[{HOSTILE: 1}], **texts))
    write_rows(run / "samples/update-000002.jsonl", lines("", [0], id="x", prompt=[f"in training {HOSTILE}"]))
    (summary := read_json(run / "summary.json"))["eval"]["a"]["metrics"] = {"<script>": 0.5}
    write_document(run / "summary.json", summary)
    shown, page = command("samples", run, "--domain", "a"), write_report(run).read_text()
    # Two lists have the row, with its seven texts.
    assert shown.count(f"| {ESCAPED}\n          | Verdict: better") == 14
    assert page.count(f"<span>{html.escape(ESCAPED)}\nVerdict: better") == 14
    assert f"in training {html.escape(ESCAPED)}" in page
    assert "<td>&lt;script&gt;</td><td>-</td><td>0.500</td>" in page and "<script>" not in page
    assert not set("\x1b\x9b\r\u202e") & set(shown + page) and "\nVerdict" not in shown
