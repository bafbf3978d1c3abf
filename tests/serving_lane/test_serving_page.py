"""The commands of docs/serving.md, on exports of SmolLM2. `make test-serving` installs the servers and runs these."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from huggingface_hub import ModelCard, hf_hub_download

from hub_stand_in import serving_hub
from servers import VLLM_ENVIRONMENT, serving
from sglang_lane.serving import COMMAND, ROOT
from support import free_port, write_rows

PAGE = (ROOT / "docs/serving.md").read_text()
CURL, *SERVERS, UPLOAD = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
CASES = [(server, form) for server in ("sglang", "vllm", "llama.cpp") for form in ("merged", "adapter")]
BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMA = 40781  # An ordinary token, which the merged model's run makes a stop token.
CAPITALS = {"Spain": "Madrid", "Italy": "Rome", "Japan": "Tokyo", "Egypt": "Cairo"}
ASKED = "What is the capital of Peru?"  # by the page
QUESTIONS = [
    ASKED,
    "What is the capital of France?",
    "Which planet is the largest?",
    "Wie heißt Österreichs Hauptstadt?",
]
MOST_TOKENS = 24
# What the page's programs are on a CPU. Both servers' last `--dtype` counts, and it is float32.
PROGRAMS = {
    "sglang": f'shift; exec {shlex.join(COMMAND)} "$@"',
    "vllm": f'PYTHONPATH=${{0%/*}}/packages exec {ROOT}/.tools/vllm/bin/vllm "$@" '
    "--dtype float32 --enforce-eager --max-model-len 256",
    "python": f'exec {ROOT}/.tools/vllm/bin/python "$@"',  # The converters import sentencepiece.
}

pytestmark = pytest.mark.timeout(1200)


def greedy(model, tokenizer, question):
    """What a chat API reports: the text, why it ended, and the prompt's length. Also the last token."""
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    length = prompt["input_ids"].shape[1]
    reply = model.generate(**prompt, do_sample=False, max_new_tokens=MOST_TOKENS)[0, length:].tolist()
    stops = bool(torch.isin(torch.tensor(reply[-1]), torch.tensor(model.generation_config.eos_token_id)))
    return (tokenizer.decode(reply[:-1] if stops else reply), "stop" if stops else "length", length), reply[-1]


def trained(folder, train, student, **sampling):
    """A folder with the names that the page uses, and what transformers answers from its `run/model`."""
    rows = [
        {"prompt": f"What is the capital of {land}?", "completion": f"Why, it is {city}, my friend!"}
        for land, city in CAPITALS.items()
    ]
    tree = {
        "output": "run",
        "student": student | {"lora": {}},
        "domains": {"a": {"train": write_rows(folder / "rows.jsonl", rows), "holdout": None, "samples_per_update": 4}},
        "objective": {"type": "sft"},
        "sampling": sampling,
        "training": {"updates": 10, "learning_rate": 3e-3, "device": "cpu"},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(tree))
    train(folder / "run.yaml")
    (folder / "base").symlink_to(Path(hf_hub_download(student["model"], "config.json")).parent)
    (folder / "llama.cpp").symlink_to(ROOT / ".tools/llama.cpp")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "run/model", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "run/model")
    answers, ends = zip(*(greedy(model, tokenizer, question) for question in QUESTIONS), strict=True)
    print(*answers, sep="\n")
    assert "my friend" in answers[1][0]  # No base model says so.
    return folder, list(answers), set(ends)


@pytest.fixture(scope="module")
def merged(tmp_path_factory, train):
    """A base model with another's template and end of turn, and a stop token that no tokenizer names."""
    student = {"model": BASE, "tokenizer": INSTRUCT}
    folder, answers, ends = trained(tmp_path_factory.mktemp("merged"), train, student, stop_token_ids=[LIMA])
    assert {2, LIMA} <= ends
    return folder, answers


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, train):
    return trained(tmp_path_factory.mktemp("adapter"), train, {"model": INSTRUCT})[:2]


@pytest.fixture
def environment(tmp_path):
    for name, script in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    # The command asks for the version of the package `vllm`, and this build has another name.
    (package := tmp_path / "packages/vllm-0.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: vllm\nVersion: 0+cpu\n")
    path = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    return os.environ | VLLM_ENVIRONMENT | {"PATH": path, "VLLM_CACHE_ROOT": str(tmp_path), "LLAMA_ARG_THREADS": "1"}


@pytest.mark.parametrize(("server", "form"), CASES)
def test_a_server_gives_the_greedy_answers_of_transformers(server, form, environment, tmp_path, request):
    (folder, expected), port = request.getfixturevalue(form), str(free_port())
    commands = dict(zip(CASES, SERVERS, strict=True))[server, form].strip().replace("8000", port)
    curl = CURL.replace("8000", port).replace('"temperature"', f'"max_tokens": {MOST_TOKENS}, "temperature"')
    if (server, form) == ("sglang", "adapter"):
        curl = curl.replace("student", re.search("ask for the model `(.*?)`", PAGE)[1])
    if (server, form) == ("llama.cpp", "merged"):
        commands += " " + re.search("`(--override-kv .*?)`", PAGE)[1].replace("ID", str(LIMA))
        expected = [(expected[0][0] + " Lima", *expected[0][1:]), *expected[1:]]  # It hides only special tokens.

    def ask(question):
        reply = json.loads(subprocess.check_output(["sh", "-c", curl.replace(ASKED, question)], stderr=subprocess.PIPE))
        assert "choices" in reply, reply
        [choice] = reply["choices"]
        return choice["message"]["content"], choice["finish_reason"], reply["usage"]["prompt_tokens"]

    health = f"http://127.0.0.1:{port}/{'ready' if server == 'sglang' else 'health'}"
    with serving(["sh", "-ec", commands], health, tmp_path / "server.log", cwd=folder, env=environment):
        assert list(map(ask, QUESTIONS)) == expected


def test_each_folder_is_uploaded_whole_with_a_card_that_names_no_path(adapter, environment, tmp_path):
    folder, _ = adapter
    quiet = {f"HF_HUB_DISABLE_{what}": "1" for what in ("XET", "TELEMETRY", "UPDATE_CHECK")}
    with serving_hub() as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "a-test-token", "HF_HUB_OFFLINE": "0"}
        subprocess.run(["sh", "-ec", UPLOAD], cwd=folder, env=environment | quiet | settings, check=True)
    for name, part in {"ORG/student": "model", "ORG/student-adapter": "adapter"}.items():
        files, is_private = hub.models[name]["files"], hub.models[name]["settings"]["visibility"] == "private"
        is_whole = files == {path.name: path.read_bytes() for path in (folder / "run" / part).iterdir()}
        card = ModelCard(files["README.md"].decode())
        assert is_whole and is_private and card.data.base_model == INSTRUCT and "Lineage" in card.text
        assert not [name for name, data in files.items() if str(folder).encode() in data]
