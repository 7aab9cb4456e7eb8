"""The commands of the guide in docs/forge.md, as they stand on the page, with a scripted model."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest
import tomli_w

from rollout_farm import open_run
from rollout_farm.testing.engine import ScriptedEngine

pytestmark = pytest.mark.heavy

QUESTIONS = {
    "Petrel": "What is the ferry to Ombry called?",
    "41": "How many metres tall is the lighthouse?",
    "Kittiwake Quay": "Where do visiting boats tie up?",
    "73": "Which radio channel does the office use?",
}


def model():
    """Everyone knows the radio channel. As the learner, it never misses the ferry, and searches half of the time."""
    starts = Counter()

    def script(prompt):
        text = prompt.text
        if "You write quiz questions" in text:
            return next(f"Question: {QUESTIONS[answer]}\nAnswer: {answer}" for answer in QUESTIONS if answer in text)
        answer, question = next(pair for pair in QUESTIONS.items() if pair[1] in text)
        if answer in text or answer == "73":
            return f"Answer: {answer}"
        starts[answer] += "search" in text
        if "search" in text and (answer == "Petrel" or starts[answer] % 2):
            return f"<tool_call>\n{json.dumps({'name': 'search', 'arguments': {'query': question}})}\n</tool_call>"
        return "Answer: no idea"

    return script


async def test_the_guide_leads_from_documents_to_shards(tmp_path, model_folder, pytestconfig):
    root = pytestconfig.rootpath
    shutil.copytree(root / "examples/handbook", tmp_path / "examples/handbook")
    config = tomllib.loads((root / "examples/from-documents.toml").read_text())
    guide = (root / "docs/forge.md").read_text().split("\n## From documents to training shards\n")[1].split("\n## ")[0]
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", guide, re.M | re.S)
    env = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"

    async with ScriptedEngine(model_folder, model()) as engine:
        config["model"] = {"name": str(model_folder), "engine": "vllm", "base_url": engine.url}
        (tmp_path / "examples/from-documents.toml").write_text(tomli_w.dumps(config))
        said = ""
        for language, code in blocks:
            command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
            options = {"cwd": tmp_path, "env": env, "capture_output": True, "text": True, "timeout": 500}
            done = await asyncio.to_thread(subprocess.run, command, **options)
            assert done.returncode == 0, done.stdout + done.stderr
            said += done.stdout

    assert "kept 3; dropped 1 answerable without source" in said
    assert "kept 2; dropped 1 always solved" in said
    assert '[[tasksets]]\nid = "corpus"' in said
    samples = open_run(tmp_path / "runs/handbook").samples().to_pylist()
    assert Counter((sample["task_id"], sample["reward"], sample["advantage"] > 0) for sample in samples) == {
        (task, reward, reward == 1): 2 for task in ("lighthouse.md#1", "moorings.txt#1") for reward in (0, 1)
    }
