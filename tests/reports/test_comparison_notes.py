"""A comparison's notes say which runs they are about."""

import shutil

from mopd.base.run_folder import RunFolder, write_document
from mopd.reports.comparing.comparison import compare
from mopd.reports.comparing.runs import find_runs


def test_a_note_names_its_variants_runs_unless_it_holds_for_all(stored):
    for variant, seen in (("clean", 0), ("leaky", 2)):
        folder = RunFolder(shutil.copytree(stored / "run", stored / "campaign" / variant / "seed-0"))
        summary = folder.read_summary()
        summary["eval"]["a"] |= {"seen_by_student": seen, "seen_by_teacher": 1}
        write_document(folder.summary, summary)
    notes = compare(find_runs([stored / "campaign"]))["notes"]
    assert [note.partition(" of the ")[0] for note in notes if "has trained on" in note] == [
        "The teacher has trained on 1",
        "leaky/seed-0: The student has trained on 2",
    ]
