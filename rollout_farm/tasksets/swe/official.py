"""A program that calls the makers' own code, which knows each project's quirks. It imports nothing of ours.

Its argument names a function below. That function's arguments come in as JSON, and its result goes out so.
"""

import json
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any


class _Unused(ModuleType):
    """Stands for a module from which names are imported, but never used."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return object


def _swebench(module: str) -> Any:
    # These packages' __init__ files import Modal, datasets and more: seconds of work that grading has no use for.
    for package in ("swebench", "swebench.harness"):
        if package not in sys.modules:
            found = find_spec(package)
            assert found is not None, f"{package} is not installed"
            sys.modules[package] = module_from_spec(found)
    return import_module(f"swebench.{module}")


def swebench_report(row: dict[str, Any], log: str) -> dict[str, Any]:
    spec = _swebench("types").TestSpec(image="", eval_script_list=[], **row)
    prediction = {"instance_id": spec.instance_id, "model_patch": ""}
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(log)
        file.flush()
        report = _swebench("harness.grading").get_eval_report(spec, prediction, file.name, True)[spec.instance_id]
    status = report.get("tests_status", {})
    held = [test for name in ("FAIL_TO_PASS", "PASS_TO_PASS") for test in status.get(name, {}).get("success", [])]
    return {"held": held, "never_ran": report["infra_failure_reason"] if report["infra_failure"] else None}


def _swesmith_profiles() -> Any:
    # swesmith was written for swebench 4. What it misses in 5, and the clients, serve only to build and run images.
    constants = _swebench("harness.constants")
    vars(constants).update(DOCKER_USER="root", DOCKER_WORKDIR="/testbed", KEY_INSTANCE_ID="instance_id")
    for module in ("swebench.harness.dockerfiles", "docker", "docker.models.containers", "dotenv", "ghapi.all"):
        sys.modules[module] = _Unused(module)
    return import_module("swesmith.profiles").registry


def swesmith_repositories() -> list[str]:
    return list(_swesmith_profiles().keys())


def swesmith_command(repository: str, row: dict[str, Any]) -> str:
    return str(_swesmith_profiles().get(repository).get_test_cmd(row)[0])


def swesmith_statuses(repository: str, log: str) -> Any:
    return _swesmith_profiles().get(repository).log_parser(log)


def _rebench_parsers(checkout: str) -> dict[str, Any]:
    sys.path.insert(0, checkout)
    module = import_module("lib.agent.log_parsers")
    return {name: value for name, value in vars(module).items() if callable(value)} | dict(module.NAME_TO_PARSER)


def rebench_parser_names(checkout: str) -> list[str]:
    return list(_rebench_parsers(checkout))


def rebench_statuses(checkout: str | None, parser: str, log: str) -> Any:
    if checkout:
        return _rebench_parsers(checkout)[parser](log)
    return _swebench("harness.log_parsers").PARSER_REGISTRY[parser](log, None)


def multi_swe_instance(pull_request: dict[str, Any]) -> Any:
    parsed = import_module("multi_swe_bench.harness.pull_request").PullRequest.from_dict(pull_request)
    config = import_module("multi_swe_bench.harness.image").Config(need_clone=False, global_env=None, clear_env=False)
    return import_module("multi_swe_bench.harness.instance").Instance.create(parsed, config)


def multi_swe_report(pull_request: dict[str, Any], before: list[dict[str, Any]], log: str) -> dict[str, Any]:
    """`before` has the results with no patch, and with the test patch alone."""
    results = map(import_module("multi_swe_bench.harness.test_result").TestResult.from_dict, before)
    generate = import_module("multi_swe_bench.harness.report").generate_report
    report = generate(multi_swe_instance(pull_request), *results, log)
    return {"passed": list(report.fix_patch_result.passed_tests), "objection": report.error_msg}


if __name__ == "__main__":
    answer = globals()[sys.argv[1]](**json.load(sys.stdin))
    print(f"\n{json.dumps(answer)}")
