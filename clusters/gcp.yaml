# Six H200 nodes on Google Cloud, and CPU nodes for sandboxes that come and go with demand. It has never been launched.
# Replace each YOUR_..., then: ray up clusters/gcp.yaml
#
# YOUR_SUBNET belongs to a network of the cluster's own, whose firewall lets in SSH and the subnet, and nothing else.
# YOUR_KEYS is a secret in Secret Manager, which holds DOCKER_HUB_TOKEN and any other keys as NAME=VALUE lines.
# YOUR_NODE_ACCOUNT is a service account that may read it, pull the image, and read, write and delete in the bucket.
# YOUR_HEAD_ACCOUNT also has the roles compute.instanceAdmin.v1 and iam.serviceAccountUser.

cluster_name: rollout-farm
auth_mode: token
max_workers: 14
idle_timeout_minutes: 15 # A node takes its cache of task images with it.

provider:
  type: gcp
  project_id: YOUR_PROJECT
  region: us-central1
  availability_zone: us-central1-b # That of your reservation.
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
    - --env-file=$HOME/rollout-farm.env
    - --volume=rollout-farm-downloads:/root/.cache # For the model.
    - --volume=/var/cache/rollout-farm:/var/cache/rollout-farm # For agents, and the trainer's weights.

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      <<: &machine
        networkInterfaces:
          - subnetwork: regions/us-central1/subnetworks/YOUR_SUBNET
            nicType: GVNIC
            accessConfigs: [{name: External NAT, type: ONE_TO_ONE_NAT}]
        serviceAccounts:
          - {email: YOUR_NODE_ACCOUNT, scopes: ["https://www.googleapis.com/auth/cloud-platform"]}
      machineType: n2-highmem-16
      serviceAccounts:
        - {email: YOUR_HEAD_ACCOUNT, scopes: ["https://www.googleapis.com/auth/cloud-platform"]}
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            sourceImage: &ubuntu projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
            diskType: zones/us-central1-b/diskTypes/pd-balanced
            diskSizeGb: "500"

  inference:
    min_workers: 5
    max_workers: 5
    labels: {role: inference}
    resources: {CPU: 224, GPU: 8}
    node_config: &h200
      <<: *machine
      machineType: a3-ultragpu-8g
      scheduling:
        provisioningModel: RESERVATION_BOUND
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE
      reservationAffinity:
        consumeReservationType: SPECIFIC_RESERVATION
        key: compute.googleapis.com/reservation-name
        values: [YOUR_RESERVATION]
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            sourceImage: projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580
            diskType: zones/us-central1-b/diskTypes/hyperdisk-balanced
            diskSizeGb: "2000"

  trainer:
    min_workers: 1
    max_workers: 1
    labels: {role: trainer}
    resources: {CPU: 224, GPU: 8}
    node_config: *h200

  sandboxes:
    min_workers: 0
    max_workers: 8
    labels: {sandboxes: "yes"}
    resources: {CPU: 64, memory: 481036337152} # 448 of its 512 GiB.
    node_config:
      <<: *machine
      machineType: n2-highmem-64
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            sourceImage: *ubuntu
            diskType: zones/us-central1-b/diskTypes/pd-ssd
            diskSizeGb: "4000"
    docker:
      # Sandboxes are siblings of Ray's container. docs/cluster.md gives the reason for each line.
      worker_run_options:
        - --privileged
        - --pid=host
        - --volume=/var/run/docker.sock:/var/run/docker.sock
        - --volume=/tmp/ray:/tmp/ray

initialization_commands:
  - cloud-init status --wait >/dev/null || true
  - >-
    command -v docker ||
    { sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install --yes docker.io; }
  - sudo usermod --append --groups docker "$USER"
  # Where the image neither has NVIDIA's container toolkit nor offers it, add NVIDIA's apt source before this.
  - >-
    if command -v nvidia-smi; then
    { command -v nvidia-ctk || sudo apt-get -o DPkg::Lock::Timeout=600 install --yes nvidia-container-toolkit; } &&
    sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl reload docker; fi
  - umask 077 && gcloud secrets versions access latest --secret=YOUR_KEYS >~/rollout-farm.env
  - gcloud auth print-access-token | docker login --username oauth2accesstoken --password-stdin YOUR_REGISTRY
  # Also outlasts the shared SSH connection that Ray opened before this user was in the docker group.
  - docker pull YOUR_REGISTRY/rollout-farm:latest

# Left out, these would default to installing a nightly Ray and an old Google client.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --object-store-memory=4000000000
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379" --object-store-memory=4000000000
