"""cluster.yaml, the job files, and the IAM policies of docs/aws.md."""

import json
import re
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


def load_cluster_config():
    from ray.autoscaler._private.util import prepare_config

    return prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))  # Fills in Ray's defaults.


def load_json_block(heading):
    section = (ROOT / "docs/aws.md").read_text().partition(f"# {heading}\n")[2]
    return json.loads(re.search(r"```json\n(.*?)```", section, re.DOTALL)[1])


def list_allowed_actions(heading):
    return {action for statement in load_json_block(heading)["Statement"] for action in statement["Action"]}


def test_cluster_yaml_is_valid_pinned_and_private():
    from ray.autoscaler._private.aws.config import _configure_from_network_interfaces
    from ray.autoscaler._private.util import validate_config

    validate_config(config := load_cluster_config())
    text = yaml.dump(config).replace("ubuntu-24.04/latest/ami-id", "")
    assert not any(value in text for value in ("0.0.0.0", "latest", ".dev0"))
    assert (config["auth_mode"], "RAY_AUTH_MODE=token" in text) == ("token", True)
    for node_type in _configure_from_network_interfaces(config)["available_node_types"].values():
        node_config = node_type["node_config"]
        assert node_config["SecurityGroupIds"]  # Ray's default group allows SSH from any address.
        assert node_config["NetworkInterfaces"][0]["AssociatePublicIpAddress"] is False
        assert node_config["ImageId"].startswith("resolve:ssm:/aws/service/deeplearning/")


def test_images_match_the_tested_ray_python_and_cuda():
    python_tag = "py" + (ROOT / ".python-version").read_text().strip().replace(".", "")
    image = f"rayproject/ray:{version('ray')}-{python_tag}"
    cuda_major = re.search(r"(?m)^cuda-toolkit==(\d+)", (ROOT / "constraints.txt").read_text())[1]
    docker_configs = load_cluster_config()["docker"], load_cluster_config()["available_node_types"]["gpu"]["docker"]
    assert docker_configs[0]["image"] == f"{image}-cpu"
    assert docker_configs[1]["worker_image"].startswith(f"{image}-cu{cuda_major}")
    assert f"FROM {image}-" in (ROOT / "jobs/Dockerfile").read_text()
    assert yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]["rayVersion"] in image


@pytest.mark.filterwarnings("ignore:Could not find AMI")
def test_documented_policies_allow_the_actions_of_rays_launcher_and_autoscaler(tmp_path, monkeypatch):
    import boto3
    from botocore.client import BaseClient
    from moto import mock_aws
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    monkeypatch.setenv("HOME", str(tmp_path))  # Ray writes an SSH key there.
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    actions, make_api_call = set(), BaseClient._make_api_call

    def record_action(client, operation, parameters):
        actions.add(f"{client.meta.service_model.service_name}:{operation}")
        return make_api_call(client, operation, parameters)

    with mock_aws():
        config = load_cluster_config()
        ec2, iam = (boto3.client(name, config["provider"]["region"]) for name in ("ec2", "iam"))
        for name in ("headcount-head", "headcount-worker"):
            iam.create_instance_profile(InstanceProfileName=name)
        network = {
            "SubnetId": ec2.describe_subnets()["Subnets"][0]["SubnetId"],
            "Groups": [ec2.describe_security_groups()["SecurityGroups"][0]["GroupId"]],
        }
        for node_type in config["available_node_types"].values():
            node_type["node_config"]["NetworkInterfaces"][0].update(network)
        monkeypatch.setattr(BaseClient, "_make_api_call", record_action)

        config = AWSNodeProvider.bootstrap_config(config)
        assert actions == list_allowed_actions("The launcher policy") - {"iam:PassRole"}
        actions.clear()
        config = AWSNodeProvider.fillout_available_node_types_resources(config)
        provider = AWSNodeProvider(config["provider"], config["cluster_name"])
        for node_type in config["available_node_types"].values():
            provider.create_node(node_type["node_config"], {}, 1)
        node_ids = provider.non_terminated_nodes({})
        provider.set_node_tags(node_ids[0], {"ray-node-status": "up-to-date"})
        tags = provider.node_tags(node_ids[0])
        provider.terminate_nodes(node_ids)
    assert len(node_ids) == 3
    assert tags["ray-cluster-name"] == "headcount"  # The policy's condition.
    implicit_actions = {"iam:PassRole", "ssm:GetParameters"}  # EC2 checks these within RunInstances.
    assert actions | implicit_actions == list_allowed_actions("The autoscaler policy")


def test_documented_lifecycle_rule_matches_the_s3_api():
    from botocore.session import get_session
    from botocore.validate import validate_parameters

    operation = get_session().get_service_model("s3").operation_model("PutBucketLifecycleConfiguration")
    parameters = {"Bucket": "bucket", "LifecycleConfiguration": load_json_block("Versioned buckets")}
    validate_parameters(parameters, operation.input_shape)
    assert {"kms:Decrypt", "kms:GenerateDataKey"} < list_allowed_actions("Storage")


@pytest.mark.parametrize("command", ["preprocess", "train", "count"])
def test_job_script_reads_its_config_file(tmp_path, command):
    settings = tomllib.loads((ROOT / f"jobs/{command}.toml").read_text())[command]
    data = settings.get("source") or settings.get("data") or settings["sources"][0]
    result = subprocess.run([sys.executable, ROOT / f"jobs/{command}.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr == f"error: cannot read {tmp_path / data}: no such file or directory\n"
