# Six GPU machines of your own. The head is left to the trainer, and the others serve the model and host sandboxes.
# It has never been launched. Replace each YOUR_..., then: ray up clusters/machines.yaml
#
# Each machine needs Docker, NVIDIA's container toolkit and a login to the image's registry, and must run no other
# Ray: `ray stop` here ends them all. Nothing sets up a firewall; docs/security.md says what to keep private.
# Each also needs the file ~/rollout-farm.env, with DOCKER_HUB_TOKEN and any other keys as NAME=VALUE lines.

cluster_name: rollout-farm
auth_mode: token

provider:
  type: local
  head_ip: YOUR_HEAD
  worker_ips: [YOUR_WORKER_1, YOUR_WORKER_2, YOUR_WORKER_3, YOUR_WORKER_4, YOUR_WORKER_5]

auth:
  ssh_user: YOUR_USER
  ssh_private_key: ~/.ssh/YOUR_KEY # Ray copies it to the head, so make one for this cluster alone.

docker:
  image: YOUR_REGISTRY/rollout-farm:latest
  container_name: rollout-farm
  disable_shm_size_detection: true
  run_options:
    - --gpus=all
    - --ipc=host
    - --ulimit=nofile=1048576
    - --ulimit=memlock=-1
    - --env-file=$HOME/rollout-farm.env
    - --volume=rollout-farm-downloads:/root/.cache # For the model.
    - --volume=/var/cache/rollout-farm:/var/cache/rollout-farm # For agents, and the trainer's weights.
    - --volume=/YOUR_SHARED_FOLDER:/YOUR_SHARED_FOLDER # For run.output. With a bucket, remove it.
  # Sandboxes are siblings of Ray's container. docs/cluster.md gives the reason for each line.
  worker_run_options:
    - --privileged
    - --pid=host
    - --volume=/var/run/docker.sock:/var/run/docker.sock
    - --volume=/tmp/ray:/tmp/ray

initialization_commands:
  - test -s ~/rollout-farm.env || { echo "$HOME/rollout-farm.env is missing or empty on this machine" >&2; exit 1; }

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --object-store-memory=4000000000
    --labels=role=trainer --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379" --object-store-memory=4000000000 --labels=role=inference,sandboxes=yes
