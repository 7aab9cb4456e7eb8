"""A program that puts one question to the `swebench` package: a row's script, or what a log of it means."""

import json
import sys
import tempfile
from importlib import import_module
from typing import Any


def answer(row: dict[str, Any], log: str | None = None) -> Any:
    spec = import_module("swebench.harness.utils").make_test_spec(row)
    if log is None:
        return spec.eval_script
    prediction = {"instance_id": row["instance_id"], "model_patch": ""}
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(log)
        file.flush()
        grading = import_module("swebench.harness.grading")
        report = grading.get_eval_report(spec, prediction, file.name, True)[row["instance_id"]]
    status = report.get("tests_status", {})
    held = [test for name in ("FAIL_TO_PASS", "PASS_TO_PASS") for test in status.get(name, {}).get("success", [])]
    if import_module("swebench.harness.constants").START_TEST_OUTPUT not in log:
        return {"held": [], "never_ran": "it ended before they began"}
    return {"held": held, "never_ran": report["infra_failure_reason"] if report["infra_failure"] else None}


if __name__ == "__main__":
    print(json.dumps(answer(**json.load(sys.stdin))))
