# NOT RUN: no test has tried this on Kubernetes. It shows how its variables map to the server's flags.
# One replica of two nodes with eight GPUs each. The image needs `pip install ".[serve]"`.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: dit-wrapper
spec:
  replicas: 1 # With more, video jobs need sticky routing.
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: { app: dit-wrapper, role: leader }
      spec:
        terminationGracePeriodSeconds: 1800 # SIGTERM lets the queue drain.
        containers:
          - &node
            name: dit-wrapper
            image: your-image
            command: [dit-wrapper, serve]
            args:
              - --model=Wan2.2-T2V
              - --negative_prompt=blurry
              - --cfg_degree=2
              - --ulysses_degree=8
              - --shard_dit
              - --host=0.0.0.0
              - --output_directory=/results # Mount a volume there, for videos to outlive the pod.
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node_rank=$(LWS_WORKER_INDEX)
              - --master_addr=$(LWS_LEADER_ADDRESS)
            env:
              - name: DIT_WRAPPER_API_KEY
                valueFrom:
                  secretKeyRef: { name: dit-wrapper, key: api-key }
              - { name: GLOO_SOCKET_IFNAME, value: eth0 }
              - { name: NCCL_SOCKET_IFNAME, value: eth0 }
            resources:
              limits: { nvidia.com/gpu: 8 }
            volumeMounts:
              - { name: shared-memory, mountPath: /dev/shm }
            readinessProbe: # Not for liveness: it is 503 while the server itself restarts its ranks.
              httpGet: { path: /health, port: 8000 }
        volumes: &volumes
          - name: shared-memory
            emptyDir: { medium: Memory }
    workerTemplate:
      spec:
        terminationGracePeriodSeconds: 1800
        containers:
          - <<: *node
            readinessProbe: null
        volumes: *volumes
---
apiVersion: v1
kind: Service
metadata:
  name: dit-wrapper-api
spec:
  selector: { app: dit-wrapper, role: leader }
  ports:
    - port: 8000
