"""Four ranks, of which none holds the whole model, load and publish what one rank does."""

from functools import partial
from pathlib import Path

import torch
import yaml

import versions_worker
from architectures import write_architecture
from models import storage
from mopd.models import token_rows
from mopd_trainer.ranks import Ranks
from ranked import run_ranks
from support import EOS, recipe

assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


def write_models(home):
    for kind in ("qwen3", "qwen3_moe", "qwen3_5_moe"):
        write_architecture(home / kind, kind)
    tensors = storage.take_tensors(folder := Path(write_architecture(home / "falsely tied", "qwen3")))
    storage.put_tensors(folder, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + 1})
    tensors = storage.take_tensors(folder := Path(write_architecture(home / "blank rows", "llama")))
    tensors["lm_head.weight"][EOS] = 0
    storage.put_tensors(folder, tensors)


def flat(snapshot):
    return {name: tensor for bucket in snapshot.values() for name, tensor in bucket.items()}


def test_four_ranks_load_and_publish_what_one_does_and_each_keeps_only_its_share(tmp_path, models):
    (path := tmp_path / "run.yaml").write_text(yaml.safe_dump(recipe(tmp_path, models)))
    write_models(tmp_path)
    run_ranks(versions_worker, 4, tmp_path, path)
    four, one = torch.load(tmp_path / "results.pt"), versions_worker.publish_all(path, Ranks(torch.device("cpu")))
    assert token_rows.IDS in flat(four["adapter and token rows"]["after"])
    assert "lm_head.weight" in flat(four["falsely tied"]["after"]) and len(four["hub layout"]["after"]) > 2
    for name, found in four.items():
        assert_same(found["loaded"], one[name]["loaded"])
        for when in ("during", "after"):
            assert_same(found[when], one[name]["during"])
        assert_same(
            found["outline"], {file: {n: t.to("meta") for n, t in b.items()} for file, b in found["after"].items()}
        )
        assert any(not torch.equal(tensor, flat(found["after"])[key]) for key, tensor in flat(found["second"]).items())
        assert_same(found["copied"], {key: t.to(found["copied"][key].dtype) for key, t in found["trained"].items()})
        if versions_worker.SGLANG not in versions_worker.CASES[name][1]:
            assert_same(flat(found["second"]), found["copied"])
        assert sum(found["bytes"]) == one[name]["bytes"][0] > 1.9 * max(found["bytes"])
        assert found["still kept"] == [[False, True]] * 4
