"""Finds the model that a new teacher was trained from, among the student and the models that it was made from."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mopd.base.errors import InputError
from mopd.config import StudentConfig
from mopd.config.keeping import Earlier
from mopd.config.moved import places
from mopd.models.stored.mergeable import Merge
from mopd.models.stored.merging import distance
from mopd.runs.relocation import is_recorded
from mopd.runs.stored_models import Loadable


def with_bases(merge: Merge, student: StudentConfig, loadable: Loadable, scratch: Path) -> Merge:
    """`student` is as the config names it.

    A teacher's difference from the student also undoes all that the student has learnt since their common base.
    """
    if student.lora:  # An adapter needs the same merge again if `start/` is lost, and the bases may be gone by then.
        return merge
    bases = {}
    for name, teacher in merge.teachers.items():
        alone = replace(merge, teachers={name: teacher})
        if not 0 < (nearest := distance(alone, scratch)) < math.inf:
            continue
        with suppress(InputError):  # A run that cannot be read ends the search.
            for source in _made_from(student):
                base = loadable.student(source)
                if not (found := distance(replace(alone, bases={name: base}), scratch)) < nearest:
                    break
                nearest, bases[name] = found, base
    return replace(merge, bases=bases)


def _made_from(model: StudentConfig) -> Iterator[StudentConfig]:
    """The model that its run began with, and so on back, for as long as each is still as it was."""
    while earlier := Earlier.of(model.model):
        manifest = earlier.manifest
        if "sha256" in (known := manifest.get("models", {}).get("student.model", {})):
            present = (place for place in places(known["name"], manifest, earlier.root) if Path(place).is_dir())
            name = next((place for place in present if is_recorded("student.model", place, manifest)), None)
        else:  # It is on the Hub.
            name = known.get("name")
        if not name:
            return
        trusts = model.trust_remote_code and earlier.was_made_here  # A stranger's manifest could name any code.
        yield (model := StudentConfig(model=name, revision=known.get("revision"), trust_remote_code=trusts))
