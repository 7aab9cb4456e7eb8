"""A program that asks the `swebench` package what a test log means, since its parsers know each project's quirks."""

import json
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any


def read_log(row: dict[str, Any], log: str) -> dict[str, Any]:
    # These packages' __init__ files import Modal, datasets and more: seconds of work that grading has no use for.
    for package in ("swebench", "swebench.harness"):
        found = find_spec(package)
        assert found is not None, f"{package} is not installed"
        sys.modules[package] = module_from_spec(found)
    spec = import_module("swebench.types").TestSpec(image="", eval_script_list=[], **row)
    prediction = {"instance_id": spec.instance_id, "model_patch": ""}
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(log)
        file.flush()
        reports = import_module("swebench.harness.grading").get_eval_report(spec, prediction, file.name, True)
    report = reports[spec.instance_id]
    status = report.get("tests_status", {})
    held = [test for name in ("FAIL_TO_PASS", "PASS_TO_PASS") for test in status.get(name, {}).get("success", [])]
    return {"held": held, "never_ran": report["infra_failure_reason"] if report["infra_failure"] else None}


if __name__ == "__main__":
    print(json.dumps(read_log(**json.load(sys.stdin))))
