"""A run whose `student.model` comes from an earlier run keeps that run's domains."""

import shutil

import pytest
import torch

from models.merged_teachers import write_adapter
from models.storage import load
from mopd.base import secrecy
from mopd.base.errors import InputError
from mopd.base.run_folder import RunFolder, read_document, write_document
from mopd.config.config_file import build_config, dump_config, load_config
from mopd.config.from_python import validated
from mopd.config.resolved import resolve
from mopd.launch.changes import check_next_run
from mopd.launch.pods.chart_values import refuse_missing_pods
from mopd.prepare.checks.check import check
from mopd.prepare.merged_start import write_merge
from mopd.prepare.strategy import measuring, rule
from mopd.runs.dividing import count_updates, describe_rows, divide_rows
from mopd.runs.identity import ChangedError, decide
from mopd.runs.kept_domains import check_kept
from mopd.runs.manifest import add_to_manifest, read_run, write_manifest
from mopd.runs.provenance import describe_models
from skills import questions
from support import merged_by_peft, nudged, write_model, write_rows

SFT = {"objective": {"type": "sft"}}


@pytest.fixture
def home(tmp_path):
    (folder := tmp_path / "home").mkdir()
    return folder


@pytest.fixture
def configure(home, models):
    def configure(name, student, *overrides, start=0, domain=None, **sections):
        """A run with one domain and one teacher. The domain has the run's name."""
        rows = write_rows(home / f"{name}.jsonl", questions(40, start, completion="7"))
        own = {"train": rows, "task": "exact", "holdout": 8, "samples_per_update": 6} | (domain or {})
        tree = {"output": name, "student": {"model": str(student)}, "domains": {name: own}, "strategy": "manual"}
        tree |= {"teachers": {"expert": {"model": models["left"]}}} | sections
        return build_config(tree, overrides, "test", home)

    return configure


@pytest.fixture
def finish(models):
    def finish(config, model=models["student"]):
        """Leaves the files of a finished run, and trains nothing."""
        write_manifest(divided := divide_rows(config).config)
        add_to_manifest(folder := RunFolder(config.output), rows=describe_rows(divided.domains, divided.divisions))
        add_to_manifest(folder, models=describe_models(config.models, {}))
        shutil.copytree(model, folder.model)
        write_document(folder.summary, {"status": "completed", "updates": config.training.updates})
        return folder.root

    return finish


@pytest.fixture
def first(configure, finish, models):
    return finish(configure("old", models["student"], "sampling.max_tokens=3", "domains.old.hint={field: label}"))


def held_out(config, name):
    return [row.prompt for row in divide_rows(config).rows[name, "eval"]]


@pytest.mark.parametrize("part", ["", "model"])
def test_the_earlier_student_teaches_its_domains_and_the_only_teacher_the_new_one(configure, first, home, part):
    config = configure("new", first / part, "domains.new.samples_per_update=4", start=100)
    assert config.teaching.routes == {"new": "expert", "old": "earlier"}
    assert config.teachers["earlier"].model == str(first / part)
    old = config.domains["old"]
    assert (old.kept, old.hint, old.max_tokens, old.samples_per_update, old.task) == (True, None, 3, 4, "exact")
    assert check_kept(config) == []
    (home / "again.yaml").write_text(dump_config(config, home))  # as the services get it
    assert load_config(home / "again.yaml").model_dump() == config.model_dump()


def test_the_same_rows_are_held_out_along_a_chain(configure, finish, models, home):
    """The first run's choice is steered by what its teacher has seen, which later runs know nothing about."""
    seen = configure("seen", models["student"], "training.updates=3", domain={"holdout": None}, **SFT)
    chain = [configure("a", models["student"], f"teachers.expert.model={finish(seen)}")]
    assert divide_rows(chain[0]).config.divisions["a"].is_steered
    rows = held_out(chain[0], "a")
    for start, name, sections in [(100, "b", SFT), (200, "c", {})]:
        chain.append(configure(name, finish(chain[-1]), start=start, **sections))
        assert held_out(chain[-1], "a") == rows
    _, second, third = chain
    assert list(second.trained_domains) == ["b"] and ("a", "train") not in divide_rows(second).rows
    assert "sft has no teacher to rehearse a against" in "".join(check_kept(second))
    assert third.teaching.routes == {"c": "expert", "a": "earlier", "b": "earlier"}
    assert third.teachers["earlier"].model == str(home / "b")
    assert not {row.prompt for row in divide_rows(third).rows["a", "train"]} & set(rows)


def test_forget_drops_a_domain_for_good_and_refuses_a_misspelt_one(configure, finish, first):
    for forget in ("[old]", "all"):
        config = configure("new", first, f"forget={forget}", "domains.old={kept: true, share: 2}")
        assert (list(config.domains), list(config.teachers), check_kept(config)) == (["new"], ["expert"], [])
    assert list(configure("third", finish(config)).domains) == ["third", "new"]
    with pytest.raises(InputError, match=r"forget: the run in .* has no domain 010 \(it has: old\)"):
        configure("other", first, "forget=[010]")
    with pytest.raises(InputError, match="forget: should be a list of domains"):
        configure("other", first, "forget=old")


def test_a_section_of_the_same_name_adjusts_the_domain_or_with_rows_replaces_it(configure, first, home):
    config = configure("new", first, "domains.old.share=3", "teachers.earlier.replicas=2")
    assert (config.domains["old"].share, config.domains["old"].holdout, config.teachers["earlier"].replicas) == (
        3,
        8,
        2,
    )
    config = configure("new", first, f"domains.old.train={home}/new.jsonl")
    assert not config.domains["old"].kept and config.teaching.routes == {"new": "expert", "old": "expert"}
    with pytest.raises(InputError, match=r"domains\.odd\.kept: student\.model has no such domain"):
        check_kept(configure("new", first, "domains.odd.kept=true"))


def test_kept_domains_follow_the_new_objective_and_do_not_lengthen_an_epoch(configure, finish, models):
    first = finish(configure("old", models["student"], domain={"task": None, "samples_per_update": 1}, **SFT))
    settings = ["objective={task_reward_weight: 1, group_size: 2}", "training.epochs=1", "student.merge={}"]
    config = configure("new", first, *settings, "domains.new.samples_per_update=16", start=100)
    assert (config.domains["old"].samples_per_update, config.phase.needs_reward("old")) == (2, False)
    assert (count_updates(config), list(config.merged_teachers)) == (4, ["expert"])


def test_a_domain_that_can_be_neither_rehearsed_nor_scored_is_named(configure, finish, models):
    first = finish(configure("old", models["student"], domain={"holdout": None}, **SFT))
    (warning,) = check_kept(config := configure("new", first, **SFT))
    assert list(config.domains) == ["new"] and "can neither rehearse nor evaluate old" in warning
    (warning,) = check_kept(configure("new", first))
    assert "held out no rows of old" in warning


def test_rows_that_are_gone_or_changed_stop_the_checks_and_the_cures_work(configure, first, home):
    moved = (home / "old.jsonl").rename(home / "moved.jsonl")
    with pytest.raises(InputError, match=r"domains\.old\.train: it is kept .* cannot read .* or add old to `forget`"):
        check(configure("new", first))
    write_rows(home / "old.jsonl", questions(41))
    with pytest.raises(InputError, match=r"old\.jsonl has other rows .* with `teacher: earlier`"):
        check(configure("new", first))
    assert check_kept(configure("new", first, f"domains.old.train={moved}", "domains.old.kept=true")) == []
    anew = configure(
        "new", first, f"domains.old={{train: {home}/old.jsonl, teacher: earlier}}", domain={"teacher": "expert"}
    )
    assert check_kept(anew) == [] and anew.teachers["earlier"].model == str(first)


def test_a_run_may_move_with_its_files_but_a_copy_runs_no_code_unasked(configure, finish, models, home, tmp_path):
    (home / "mine").mkdir()
    (home / "mine/reward.py").write_text("def score(response, row):\n    return 1\n")
    inside = {"task": "mine/reward.py:score", "train": write_rows(home / "mine/rows.jsonl", questions(40))}
    finish(configure("old", models["student"], domain=inside, output="mine/run"))
    moved = (home / "mine").rename(tmp_path / "moved")
    config = configure("new", moved / "run")
    assert config.domains["old"].task == f"{moved}/reward.py:score" and check_kept(config) == []
    copy = shutil.copytree(moved, tmp_path / "copy")
    with pytest.raises(
        InputError, match=r"would use .*copy/reward\.py:score; if you trust that, set domains\.old\.kept"
    ):
        configure("new", copy / "run")
    (copy / "reward.py").write_text("def score(response, row):\n    return 0\n")
    assert "its code has changed" in check_kept(configure("new", copy / "run", "domains.old.kept=true"))[0]


def test_a_callable_must_be_given_again(configure, finish, models):
    def score(response, row):
        return 1.0

    with validated(configure("old", models["student"]), {"domains.old.task": score}) as config:
        first = finish(config)
    with pytest.raises(InputError, match=r"score, a callable .* is gone; set domains\.old\.task again .*forget"):
        check_kept(config := configure("new", first))
    with validated(config, {"domains.old.task": score}) as again:
        assert check_kept(again) == []


def test_a_run_resumes_with_the_domains_that_it_began_with(configure, finish, first):
    folder = RunFolder(finish(configure("new", first, start=100)))
    assert not decide(configure("new", first, start=100)).changes
    with pytest.raises(ChangedError, match=r"domains\.old"):
        decide(configure("new", first, "forget=[old]", start=100))
    shutil.rmtree(folder.root)
    manifest = read_document(RunFolder(finish(configure("new", first, "forget=[old]", start=100))).manifest)
    del manifest["config"]["forget"]  # An earlier release began it.
    write_document(folder.manifest, manifest)
    assert list(read_run(folder.root)[1].domains) == ["new"]
    for _ in range(2):
        config = configure("new", first, start=100)
        assert not decide(config).changes
        write_manifest(config)
    with pytest.raises(InputError, match=r"takes the place of one that kept no domains .* `forget: \[\]`"):
        check_next_run(configure("new", first, "on_change=restart", "seed=1", start=100))


def test_a_run_that_forgot_all_is_not_taken_for_one_that_keeps(configure, finish, first):
    finish(configure("new", first, "forget=all", start=100))
    with pytest.raises(ChangedError, match=r"domains\.old"):
        decide(configure("new", first, start=100))


def test_a_kept_servers_secrets_are_neither_shown_nor_made_up(configure, first, monkeypatch):
    manifest = read_document(path := RunFolder(first).manifest)
    stored = manifest["config"]["domains"]["old"]
    stored["tools"] = [{"mcp": "http://HOST/mcp", "api_key_env": "PIN"}]
    write_document(path, manifest)
    monkeypatch.setattr(secrecy, "known_variables", set())
    monkeypatch.setenv("PIN", "open-sesame-42")
    configure("new", first)
    assert secrecy.redact("open-sesame-42") == secrecy.HIDDEN
    stored["tools"] = [{"mcp": ["python", "-m", "server", "--token", secrecy.HIDDEN]}]
    write_document(path, manifest)
    with pytest.raises(InputError, match=r"its command has a secret, .* set domains\.old\.tools again"):
        check_kept(configure("new", first))


def test_rows_that_name_other_configs_teachers_are_all_taken_as_before(configure, finish, models, home):
    rows = [row | {"teacher_id": "xy"[place % 2]} for place, row in enumerate(questions(40))]
    old, new = ({"train": write_rows(home / f"mixed-{n}.jsonl", rows), "holdout": None} for n in "ab")
    config = configure("new", finish(configure("old", models["student"], domain=old)), domain=new)
    assert [len(divide_rows(config).rows[name, "train"]) for name in ("old", "new")] == [40, 40]


def test_a_merge_adds_what_each_teacher_learnt_from_its_own_base(configure, finish, home):
    """The student is two runs from the base. The adapter changes few matrices, and those by more than the runs did."""
    base = write_model(home / "base")
    first = finish(configure("a", base), write_model(home / "once", edit=nudged(0.002, 1)))
    second = finish(configure("b", first, start=100), write_model(home / "twice", edit=nudged(0.002, 1, 2)))
    adapter = write_adapter(home / "adapter", base, target_modules=["q_proj"])
    teachers = {
        "expert": {"model": write_model(home / "sibling", edit=nudged(0.01, 3))},
        "child": {"model": write_model(home / "child", edit=nudged(0.002, 1, 2, 4))},
        "adapted": {"model": base, "adapter": adapter},
    }
    config = configure("c", second, "student.merge.scale=0.5", domain={"teacher": "expert"}, teachers=teachers)
    assert write_merge(config, home / "merge")["bases"] == {"expert": base, "adapted": base}
    start, student, sibling, child = (load(home / name).state_dict() for name in ("base", "twice", "sibling", "child"))
    adapted = merged_by_peft(load(base), adapter).state_dict()
    gains = {n: sibling[n] - start[n] + child[n] - student[n] + adapted[n] - start[n] for n in start}
    expected = {name: student[name] + 0.5 * gains[name] for name in start}
    torch.testing.assert_close(load(home / "merge").state_dict(), expected, rtol=0, atol=1e-6)


def test_auto_merges_the_one_new_teacher_and_takes_no_base_that_has_changed(configure, finish, home):
    base, teacher = write_model(home / "base"), write_model(home / "sibling", edit=nudged(0.01, 3))
    first = finish(configure("old", base), write_model(home / "once", edit=nudged(0.01, 1)))
    config = configure("new", first, "strategy=auto", f"teachers.expert.model={teacher}")
    config.output.mkdir()
    [choice] = rule.choose_start(resolve(config), weights := measuring.compare_weights(config), True)
    assert choice.settings == {"student.merge": {"scale": "auto", "teachers": ["expert"]}} and base in choice.reason
    assert weights.moved == {"expert": pytest.approx(0.01, rel=0.05), "earlier": 0}
    unscored = configure("new", first, "strategy=auto", "domains.old.task=null")
    assert rule.choose_start(resolve(unscored), weights, True)[0].settings["student.merge"]["scale"] == 0.5
    write_model(home / "base", edit=nudged(0.001, 5))
    assert measuring.compare_weights(config).bases == {}


def test_the_chart_must_have_started_the_earlier_student(configure, first):
    with pytest.raises(InputError, match=r"no teacher; set config\.teachers\.earlier\.model="):
        refuse_missing_pods(configure("new", first, "buffer.address=buffer:1"))
    with pytest.raises(InputError, match=r"no rollout; set the value needs\.rollout=true"):
        refuse_missing_pods(configure("new", first, **SFT))
    given = [f"teachers.earlier={{model: {first}, address: 'earlier:1'}}", "buffer.address=buffer:1"]
    refuse_missing_pods(configure("new", first, *given, domain={"teacher": "expert"}))
