"""A checkpoint, a run or a model that someone else made runs none of their code."""

import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

from mopd.base.errors import InputError
from mopd.base.run_folder import seal
from mopd.runs.export import export
from trainer.test_checkpoints import saved, start  # noqa: F401


class Opens:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("digests", [True, False])
def test_a_checkpoints_metadata_runs_no_code(saved, tmp_path, digests):  # noqa: F811
    checkpoint, mark = saved.folder.checkpoint(3), tmp_path / "ran"
    (checkpoint / ".metadata").write_bytes(pickle.dumps(Opens(mark)))
    seal(checkpoint, digests)
    for read in (
        start(saved.config)[1].restore,
        lambda: export(checkpoint, tmp_path / "out", tmp_path / "a", "float32"),
    ):
        with pytest.raises(InputError, match=r"update-000003.*\.metadata names _?io\.open"):
            read()
    assert not mark.exists() and saved.folder.saved_updates() == [1, 2, 3]


def test_a_checkpoints_optimiser_settings_run_no_code(saved, tmp_path):  # noqa: F811
    checkpoint, mark = saved.folder.checkpoint(3), tmp_path / "ran"
    metadata = dcp.FileSystemReader(checkpoint).read_metadata()
    torch.save(Opens(mark), content := io.BytesIO())
    (checkpoint / "more.distcp").write_bytes(content.getvalue())
    place = next(place for index, place in metadata.storage_data.items() if index.fqn.endswith(".lr"))
    place.relative_path, place.offset, place.length = "more.distcp", 0, len(content.getvalue())
    (checkpoint / ".metadata").write_bytes(pickle.dumps(metadata))
    seal(checkpoint, digests=True)
    with pytest.raises(InputError, match=r"update-000003.*more than plain values"):
        start(saved.config)[1].restore()
    assert not mark.exists()
