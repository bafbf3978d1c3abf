"""Rows are read straight from a model's files."""

import os

import pytest
import torch
from safetensors.torch import save_file

from mopd.base.errors import InputError
from mopd.config import ModelConfig
from mopd.models.stored.weight_files import WeightFiles


def test_rows_of_each_type_are_those_that_were_saved_and_a_file_that_has_shrunk_is_refused(tmp_path):
    types = (torch.float32, torch.float16, torch.bfloat16, torch.int64)
    saved = {f"{dtype}{shape}": (50 * torch.randn(shape)).to(dtype) for dtype in types for shape in [(7,), (7, 3, 2)]}
    save_file(saved, file := tmp_path / "model.safetensors", {"format": "pt"})
    files = WeightFiles(ModelConfig(model=str(tmp_path)))
    for name, tensor in saved.items():
        for rows in (slice(0, 1), slice(2, 5), slice(4, 16), None):
            torch.testing.assert_close(files.read(name, rows), tensor[rows or ...], rtol=0, atol=0)
    os.truncate(file, 8)
    with pytest.raises(InputError, match="has changed"):
        files.read("torch.float32(7,)", slice(0, 1))
