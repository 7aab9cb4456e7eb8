# Six H200 nodes on AWS, and CPU nodes for sandboxes that come and go with demand. It has never been launched.
# Replace each YOUR_..., then: ray up clusters/aws.yaml
#
# YOUR_REGISTRY is the host of your ECR registry. YOUR_KEYS is a SecureString in Parameter Store, which holds
# DOCKER_HUB_TOKEN and any other keys as NAME=VALUE lines.
# YOUR_NODE_PROFILE is an instance profile that may read both, and read, write and delete in the run's bucket.
# YOUR_HEAD_PROFILE may also manage EC2 instances, pass the nodes' role (iam:PassRole) and call ssm:GetParameters.

cluster_name: rollout-farm
auth_mode: token
max_workers: 14
idle_timeout_minutes: 15 # A node takes its cache of task images with it.

# Ray makes a security group that lets in SSH and the cluster's own nodes, and nothing else.
provider:
  type: aws
  region: us-east-2
  availability_zone: us-east-2a # That of your reservation.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: YOUR_REGISTRY/rollout-farm:latest
  container_name: rollout-farm
  disable_shm_size_detection: true
  run_options:
    - --ipc=host
    - --ulimit=nofile=1048576
    - --ulimit=memlock=-1
    - --env=AWS_REGION=us-east-2
    - --env-file=$HOME/rollout-farm.env
    - --volume=rollout-farm-downloads:/root/.cache # For the model.
    - --volume=/var/cache/rollout-farm:/var/cache/rollout-farm # For agents, and the trainer's weights.

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      <<: &machine
        # It has NVIDIA's driver, Docker and the container toolkit.
        ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
        IamInstanceProfile: {Name: YOUR_NODE_PROFILE}
        # With one hop, no container on the engine's own network can get the node's credentials.
        MetadataOptions: {HttpTokens: required, HttpPutResponseHopLimit: 1}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeType: gp3, VolumeSize: 4000, Iops: 16000, Throughput: 1000}
      InstanceType: r7i.4xlarge
      IamInstanceProfile: {Name: YOUR_HEAD_PROFILE}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeType: gp3, VolumeSize: 500}

  inference:
    min_workers: 5
    max_workers: 5
    labels: {role: inference}
    resources: {CPU: 192, GPU: 8}
    node_config: &h200
      <<: *machine
      InstanceType: p5en.48xlarge
      # For a Capacity Block, also set InstanceMarketOptions: {MarketType: capacity-block}.
      CapacityReservationSpecification:
        CapacityReservationTarget: {CapacityReservationId: YOUR_RESERVATION}

  trainer:
    min_workers: 1
    max_workers: 1
    labels: {role: trainer}
    resources: {CPU: 192, GPU: 8}
    node_config: *h200

  sandboxes:
    min_workers: 0
    max_workers: 8
    labels: {sandboxes: "yes"}
    resources: {CPU: 64, memory: 481036337152} # 448 of its 512 GiB.
    node_config:
      <<: *machine
      InstanceType: r7i.16xlarge
    docker:
      # Sandboxes are siblings of Ray's container. docs/cluster.md gives the reason for each line.
      worker_run_options:
        - --privileged
        - --pid=host
        - --volume=/var/run/docker.sock:/var/run/docker.sock
        - --volume=/tmp/ray:/tmp/ray

initialization_commands:
  - >-
    umask 077 && aws ssm get-parameter --region us-east-2 --name YOUR_KEYS --with-decryption
    --query Parameter.Value --output text >~/rollout-farm.env
  - aws ecr get-login-password --region us-east-2 | docker login --username AWS --password-stdin YOUR_REGISTRY

# Left out, these would default to installing a nightly Ray.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --object-store-memory=4000000000
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  # The login above is the machine's and expires. With this, Ray's container gets its own for task images in ECR.
  - >-
    mkdir -p ~/.docker && echo '{"credHelpers": {"YOUR_REGISTRY": "ecr-login"}}' >~/.docker/config.json
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379" --object-store-memory=4000000000
