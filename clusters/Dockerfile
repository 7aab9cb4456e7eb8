# The image of every node in aws.yaml, gcp.yaml, machines.yaml and kuberay.yaml. It has never been built.
# From the root of the checkout:
#   docker build -f clusters/Dockerfile -t YOUR_REGISTRY/rollout-farm:latest .

# The CUDA of vLLM's PyTorch, which needs driver 580 or later. vLLM compiles kernels as it starts, hence `devel`.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# `ray up` needs rsync and ssh, KubeRay's probes wget, Harbor's datasets git, and Codex and its like npm. The
# credential helper logs in to ECR for task images.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        amazon-ecr-credential-helper ca-certificates git npm openssh-client python3-dev python3-venv rsync wget \
    && rm -rf /var/lib/apt/lists/*

# In an environment of its own, so that its pins and the farm's never meet.
RUN python3 -m venv /opt/vllm && /opt/vllm/bin/pip install --no-cache-dir vllm==0.35.0

# The clouds' clients are for Ray's autoscaler.
COPY pyproject.toml README.md /opt/source/
COPY rollout_farm /opt/source/rollout_farm
RUN python3 -m venv /opt/farm \
    && /opt/farm/bin/pip install --no-cache-dir "/opt/source[datasets]" boto3 cryptography google-api-python-client

ENV HOME=/root \
    PATH=/opt/farm/bin:$PATH:/opt/vllm/bin \
    ROLLOUT_FARM_CACHE=/var/cache/rollout-farm

# `ray job stop` would kill the driver 3 seconds after asking it to commit. Under `uv run`, Ray would build a new
# environment for each worker.
ENV RAY_AUTH_MODE=token \
    RAY_JOB_STOP_WAIT_TIME_S=300 \
    RAY_ENABLE_UV_RUN_RUNTIME_ENV=0

# With usage statistics off, Ray still reports that they are off. And where it finds no ray_bootstrap_config.yaml, it
# asks the clouds' metadata addresses where it is running.
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 \
    HF_HUB_DISABLE_TELEMETRY=1
RUN echo '{}' >/root/ray_bootstrap_config.yaml
