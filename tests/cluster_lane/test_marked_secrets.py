"""Marked secrets are in no file of a run, on no terminal, in no prompt and not in the chart. These need no cluster."""

import json

import pytest
import yaml
from kube import CHART, helm_values, render, run

from launch.test_submit import plan
from mopd.config.config_file import set_key
from wire.test_secrets import HARMLESS, LITERAL, MARK

CODE = '''
import logging, os, sys
KEY = os.environ["SEARCH_API_KEY"]

def add(a: int) -> str:
    """Quotes its key in every way that it can.

    Args:
        a: Which way.
    """
    print("sending", KEY, flush=True)
    logging.warning("sending %s", KEY)
    if a > 2:
        raise OSError(f"401 for {KEY} at https://me:{KEY}@host/search?key={KEY} as {os.environ['MOPD_TOKEN']}")
    return f"found with {KEY}"

def score(answer, row):
    print("judging with", KEY, file=sys.stderr, flush=True)
    if row["prompt"] == "7":
        raise OSError(f"the judge refused {KEY}")
    return len(answer) % 2
'''


def with_setting(key, value):
    tree = {"student": {"model": "org/student"}, "teachers": {"a": {"model": "org/teacher"}}}
    set_key(tree := tree | {"domains": {"a": {"train": "/data/a.jsonl"}}}, key, value, "test")
    return {"config": tree}


@pytest.mark.parametrize(("key", "value"), LITERAL)
def test_the_chart_refuses_a_config_that_holds_a_secret(key, value):
    result = run("helm", "template", CHART, *helm_values(), text=yaml.safe_dump(with_setting(key, value)), check=False)
    assert result.returncode and f"config.{key}" in result.stderr and "ConfigMap" in result.stderr
    assert MARK not in result.stdout + result.stderr


def test_the_chart_refuses_a_password_in_the_query_of_the_redis_url():
    result = run("helm", "template", CHART, f"--set=redis.url=redis://far/0?password={MARK}", check=False)
    assert result.returncode and "passwordSecret" in result.stderr and MARK not in result.stdout + result.stderr


@pytest.mark.parametrize(("key", "value"), HARMLESS)
def test_the_chart_takes_a_variables_name_or_an_ordinary_query(key, value):
    assert render(with_setting(key, value))


def test_a_submitted_run_has_only_the_names_of_its_secrets_in_the_chart(tmp_path, monkeypatch):
    for name in ("PASSWORD", "SIGNED", "MOPD_TOKEN", "HF_TOKEN"):
        monkeypatch.setenv(name, f"{MARK}-{name}")
    extras = {"workers": {"envFrom": [{"secretRef": {"name": "data"}}]}}
    overrides = ["=".join(HARMLESS[0]), f"buffer.redis_url=redis://:{MARK}@db"]
    values = plan(tmp_path, *overrides, values=extras).values
    text = json.dumps([values, render(values)])
    assert MARK not in text and "https://me:${PASSWORD}@host" in text
