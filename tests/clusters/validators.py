"""Other people's schemas and parsers. Run by the Python of .ci/install-cluster-checks, and never makes a client.

Each line in is [NAME, DOCUMENT], and each line out is what the function NAME gives for it.
"""

import json
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

KUBERNETES = "1.29"


def ec2(node_config):
    from botocore.validate import ParamValidator

    shape = _run_instances()
    # Ray adds the two counts.
    report = ParamValidator().validate({"MinCount": 1, "MaxCount": 1, **node_config}, shape)
    problems = report.generate_report().splitlines()
    if node_config["InstanceType"] not in shape.members["InstanceType"].enum:
        problems.append(f"EC2 has no instance type {node_config['InstanceType']}")
    return problems


def compute_engine(node_config):
    return [error.message for error in _instance().iter_errors(node_config)]


def kubernetes(resource):
    import kubernetes_validate

    try:
        kubernetes_validate.validate(resource, KUBERNETES, strict=True)
    except kubernetes_validate.ValidationError as error:
        return [error.message]
    return []


def dockerfile(text):
    """Its instructions, each as a name and arguments, or the parser's complaint."""
    import dockerfile

    try:
        commands = dockerfile.parse_string(text)
    except dockerfile.GoParseError as error:
        return str(error)
    if unknown := {command.cmd.lower() for command in commands} - set(dockerfile.all_cmds()):
        return f"unknown instructions: {sorted(unknown)}"
    return [[command.cmd.upper(), command.value] for command in commands]


@cache
def _run_instances():
    from botocore.loaders import Loader
    from botocore.model import ServiceModel

    return ServiceModel(Loader().load_service_model("ec2", "service-2")).operation_model("RunInstances").input_shape


@cache
def _instance():
    """Google's discovery format is JSON Schema, but for its references and for leaving objects open."""
    from jsonschema import Draft202012Validator

    def convert(schema):
        if isinstance(schema.get("$ref"), str):
            return {"$ref": f"#/$defs/{schema['$ref']}"}
        if isinstance(schema.get("properties"), dict) and schema.get("type") == "object":
            return {"type": "object", "properties": schema["properties"], "additionalProperties": False}
        return schema

    package = Path(find_spec("googleapiclient").origin).parent
    api = json.loads((package / "discovery_cache/documents/compute.v1.json").read_bytes(), object_hook=convert)
    return Draft202012Validator({"$ref": "#/$defs/Instance", "$defs": api["schemas"]})


if __name__ == "__main__":
    for line in sys.stdin:
        name, document = json.loads(line)
        print(json.dumps(globals()[name](document)), flush=True)
