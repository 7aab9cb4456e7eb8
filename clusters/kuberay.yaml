# A RayJob on five GPU nodes, with sandbox pods that come and go with demand. The sixth node is left to the trainer's
# own pod. It needs KubeRay 1.6 and Kubernetes 1.29, or later. It has never been launched.
#
# Replace each YOUR_..., here and in the config. Then, in a namespace of its own that allows privileged pods:
#   kubectl create configmap rollout-farm --from-file=clusters/glm-4.5-air-scaleswe.toml
#   kubectl create secret generic rollout-farm-keys --from-env-file=KEYS_FILE
#   kubectl apply -f clusters/kuberay.yaml
#
# KEYS_FILE holds DOCKER_HUB_TOKEN, the bucket's keys and any others, as NAME=VALUE lines. YOUR_STORAGE_CLASS should
# give fast disks, such as the nodes' own. The trainer needs only the bucket, for its steps and its weights.
# To rehearse, first apply a copy with `doctor` for `serve` and a backoffLimit of 0.

apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollout-farm
spec:
  entrypoint: rollout-farm serve /etc/rollout-farm/glm-4.5-air-scaleswe.toml
  backoffLimit: 2 # Each retry gets a new cluster, and resumes the run.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 900 # A pod takes its cache of task images with it.

    headGroupSpec:
      rayStartParams: {num-cpus: "0", object-store-memory: "4000000000"}
      template:
        spec:
          containers:
            - &ray
              name: ray
              image: YOUR_REGISTRY/rollout-farm:latest
              envFrom:
                - secretRef: {name: rollout-farm-keys}
              resources:
                limits: {cpu: "8", memory: 96Gi}
              volumeMounts:
                - &config-mount {name: config, mountPath: /etc/rollout-farm}
          volumes:
            - &config {name: config, configMap: {name: rollout-farm}}

    workerGroupSpecs:
      - groupName: inference
        replicas: 5
        minReplicas: 5
        maxReplicas: 5
        labels: {role: inference}
        rayStartParams: {object-store-memory: "4000000000"}
        template:
          spec:
            automountServiceAccountToken: false
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - <<: *ray
                resources:
                  limits: {cpu: "128", memory: 1500Gi, nvidia.com/gpu: "8"}
                volumeMounts:
                  - *config-mount
                  - {name: shm, mountPath: /dev/shm}
                  - {name: disk, subPath: downloads, mountPath: /root/.cache}
                  - &cache-mount {name: disk, subPath: cache, mountPath: /var/cache/rollout-farm}
            volumes:
              - *config
              - {name: shm, emptyDir: {medium: Memory}}
              # The model takes 220 GB, and the trainer's latest weights as much again.
              - name: disk
                ephemeral:
                  volumeClaimTemplate:
                    spec:
                      accessModes: [ReadWriteOnce]
                      storageClassName: YOUR_STORAGE_CLASS
                      resources: {requests: {storage: 600Gi}}

      # Each pod has a Docker engine of its own. docs/cluster.md gives the reason for what the two containers share.
      - groupName: sandboxes
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        labels: {sandboxes: "yes"}
        rayStartParams: {object-store-memory: "4000000000"}
        template:
          spec:
            automountServiceAccountToken: false
            shareProcessNamespace: true
            # A sidecar with a probe, as a node that joins before its engine answers is left out for a while.
            initContainers:
              - name: docker
                image: docker:28.5.1-dind
                restartPolicy: Always
                args: [dockerd, --host=unix:///run/engine/docker.sock] # Named, so that it opens no TCP port.
                env: &engine
                  - {name: DOCKER_HOST, value: "unix:///run/engine/docker.sock"}
                securityContext: {privileged: true}
                startupProbe:
                  exec: {command: [docker, info]}
                  periodSeconds: 2
                  timeoutSeconds: 10
                  failureThreshold: 60
                volumeMounts:
                  - {name: disk, subPath: images, mountPath: /var/lib/docker}
                  - &engine-mount {name: engine, mountPath: /run/engine}
                  - *cache-mount
                  - &tmp-mount {name: tmp, mountPath: /tmp}
            containers:
              - <<: *ray
                env: *engine
                securityContext: {privileged: true}
                # Ray gives this out to sandboxes, which run outside this container, so let it fill a node.
                resources:
                  limits: {cpu: "60", memory: 448Gi}
                volumeMounts: [*config-mount, *engine-mount, *cache-mount, *tmp-mount]
            volumes:
              - *config
              # Ray's container cannot see the images, so the cache is on their disk to show how much room it has.
              - name: disk
                ephemeral:
                  volumeClaimTemplate:
                    spec:
                      accessModes: [ReadWriteOnce]
                      storageClassName: YOUR_STORAGE_CLASS
                      resources: {requests: {storage: 2Ti}}
              - {name: engine, emptyDir: {}}
              - {name: tmp, emptyDir: {}}
---
# Keeps Ray's and vLLM's ports to this namespace, and lets the operator ask after the job.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rollout-farm
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: kuberay-operator}
      ports:
        - {port: 8265}
