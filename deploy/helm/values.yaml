# Each Helm release is one training run. With no values, it runs the puzzle demo on CPUs. See docs/deployment.md.

# The text of the file that `mopd run` reads: `--set-file run=run.yaml`. It also sets the number of pods, through
# `rollout.replicas` and each teacher's `replicas`. The chart fills in `output` and the services' addresses.
run: null

# Overrides for `run`, such as {training: {updates: 10}}. Without `run` it is the whole config, or if it names neither a
# student model nor training data, changes to the demo.
config: {}

# Text files to mount beside the config, in /etc/mopd, as {NAME: TEXT} or with `--set-file 'files.reward\.py=reward.py'`.
# The config can then name a reward function as `task: ./NAME:function`. Together the files must stay under 1 MiB.
files: {}

# Which services to start, such as {rollout: true, teachers: [maths]}. For a built-in objective the chart works this out
# from the config. For a type of your own it starts rollout and every teacher, unless you name fewer here.
needs: {}

images:
  # The registry and tag of mopd's own images, which `make images` builds. The tag defaults to the chart's appVersion.
  registry: localhost
  tag: ""
  pullPolicy: IfNotPresent
  # Their names under that registry. The watcher and `helm test` also use the buffer's image.
  cpu: mopd
  cuda: mopd-cuda
  buffer: mopd-buffer
  # These two are full image references. The registry and tag above do not apply to them.
  redis: docker.io/library/redis:7.4.2-alpine
  sglang: docker.io/lmsysorg/sglang:v1.0.1

gpu:
  # Runs the trainer, rollout and the teachers on GPUs, with the CUDA image. Each trainer rank or torch engine gets one
  # GPU, and SGLang gets `tensor_parallel`. A role with `device: cpu`, `gpus: 0` or an engine `url` gets none.
  enabled: false
  # The name of the GPU resource. A pod that requests it also tolerates a taint with this name.
  resource: nvidia.com/gpu
  # Stops a pod at start-up if `mopd check` estimates that its GPUs have too little memory for its role.
  checkMemory: true

# The volume that the run writes to, mounted at /runs. `helm uninstall` keeps it, and installing the same release name
# again resumes the run.
storage:
  existingClaim: ""  # Use this PersistentVolumeClaim instead of creating one.
  storageClass: ""  # If empty, the cluster's default class is used.
  size: 10Gi
  # With ReadWriteOnce, the pods share one node. Several nodes need ReadWriteMany. Set this for an existing claim too.
  accessMode: ReadWriteOnce
  folder: ""  # The run writes to /runs/<folder>. The default is the release's name.

# Pod settings are merged from four layers, in this order: `defaults` (every pod), `workers` (the trainer, rollout and
# the teachers), the role (such as `trainer`), and `teachers.<name>`. Every layer accepts all of the keys below. Maps are
# merged, lists are joined, and for anything else the later layer wins.
defaults:
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # The chart adds the GPUs to these. torch starts a thread for each CPU of the limit, or else of the request.
  resources: {}
  labels: {}  # Set on the Job or Deployment and on its pods. For Kueue, set kueue.x-k8s.io/queue-name under `workers`.
  annotations: {}  # Set on the Job or Deployment and on its pods.
  schedulerName: ""  # For Volcano, set this under `workers`.
  priorityClassName: ""
  runtimeClassName: ""  # Set this to nvidia under `workers` if NVIDIA's container runtime is not the nodes' default.
  imagePullSecrets: []  # The names of existing Secrets.
  serviceAccountName: ""  # An existing service account to use instead of the one that the chart creates for the role.
  serviceAccountAnnotations: {}  # Set on the service account that the chart creates, for example for a cloud identity.
  env: []
  envFrom: []  # For example, a Secret with the keys of an object store or of Weights & Biases.
  volumes: []  # For example, an existing claim: [{name: data, persistentVolumeClaim: {claimName: data}}]
  volumeMounts: []
  shmSize: ""  # The size of /dev/shm. It is held in memory, and counts toward the pod's memory use.
  modelCacheClaim: ""  # An existing claim for Hugging Face downloads. Without one, they go to /runs/.cache.
  hfTokenSecret: ""  # An existing Secret that holds a Hugging Face token under the key `token`.
  rdma:
    resources: {}  # The RDMA devices to request, such as {rdma/ib: 1}.
    # Adds the IPC_LOCK capability. It works only for root, and only under Pod Security `privileged`. With the chart's
    # non-root user, lift the limit on locked memory on the node instead. See docs/deployment.md#gpu-nodes.
    ipcLock: false

# Pod settings for the trainer, rollout and the teachers.
workers:
  resources:  # These are sized for the demo. For a real run, set your own, including a memory limit.
    requests: {cpu: 100m, memory: 768Mi}
  shmSize: 1Gi

# Pod settings for each role. These four also accept `gpus`, which overrides the number of GPUs in each pod.
# With `placement: turns`, rollout and the teachers run in the trainer's pod, and it takes only their `env`, `envFrom`,
# `volumes` and `volumeMounts`. A teacher at a server keeps its own pod.
trainer:
  nodes: 1  # The number of trainer pods. It must divide the config's `training.ranks` evenly.
rollout: {}
# These two also accept `apiKeySecret`, an existing Secret that holds an OpenAI-compatible server's key under `api-key`.
# Only the pod of a teacher whose engine is `openai` receives it. That pod has no GPU but takes the workers'
# `nodeSelector`, so if that selects tainted GPU nodes, give it a toleration or other nodes.
teacher: {}  # Applies to every teacher.
# Applies to single teachers, by their names in the config. Adapters on one base share their pods, as do equal reference
# models and teachers that take turns. Those pods are named after the first teacher in alphabetical order, and take the
# settings of each in that order.
teachers: {}

# A rollout replica or teacher whose engine is `sglang` runs SGLang in a second container. That container gets the role's
# GPUs, resources, environment and mounts. Its arguments are in its /tmp/sglang-start/settings.json. One that takes turns
# runs in mopd's container instead; see docs/deployment.md#roles-that-take-turns. If FlashInfer fails with
# `Permission denied`, set FLASHINFER_CUBIN_DIR to a folder in /tmp.
sglang:
  # Starts the server. mopd appends the same arguments as under `mopd run`; add your own in the config's `engine.flags`.
  command: [python3, -m, sglang.launch_server]
  serviceResources:  # The resources of the mopd container beside SGLang's.
    requests: {cpu: "2", memory: 4Gi}

# Pod settings for the buffer, which hands out prompts and holds finished samples.
buffer:
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# The Redis that stores the buffer's state. It also accepts the pod settings.
redis:
  url: ""  # Use this external Redis, such as redis://host:6379/0, instead of starting one.
  passwordSecret: ""  # An existing Secret that holds the external Redis's password under the key `password`.
  # The volume of the chart's own Redis. Its class defaults to storage.storageClass.
  persistence: {enabled: true, existingClaim: "", storageClass: "", size: 2Gi}
  resources:  # Unless you set a request or a limit for memory, the chart works the request out from the config.
    requests: {cpu: 20m}

# HorizontalPodAutoscalers, which add replicas while prompts wait. They need an adapter that serves Prometheus's
# `mopd_buffer_backlog` as an external metric. See docs/deployment.md. The config's `replicas` are the minimum, and a role has
# no autoscaler unless `maxReplicas` is above that. `backlog` is the number of waiting prompts for each replica.
autoscaling:
  rollout: {maxReplicas: 0, backlog: 128}
  teachers: {maxReplicas: 0, backlog: 32}  # Each teacher has its own.
  scaleDownSeconds: 900  # The backlog rises and falls with each update, so make this several updates long.

# The watcher scales the Deployments to zero when the trainer's Job ends, which frees their GPUs.
watcher:
  enabled: true
  resources:
    requests: {cpu: 10m, memory: 128Mi}

# The Job that creates the demo's data, base model and teachers. It runs only for the demo.
prepare:
  waitSeconds: 3600  # How long the workers wait for this Job to finish.
  resources:
    requests: {cpu: 200m, memory: 2Gi}
    limits: {cpu: "2"}

# The hook that checks the config before an install, an upgrade or a rollback. It has the watcher's pod settings, or the
# trainer's if it reads the run's volume, and then these. Its requests and labels come only from `defaults` and here.
check:
  enabled: true
  resources:
    requests: {cpu: 10m, memory: 128Mi}

auth:
  # An existing Secret with the keys `token`, `redis-password` and `sglang-key`. Without one, the chart generates a Secret
  # and looks it up on each upgrade. Tools that only render the chart, such as Argo CD, cannot do that, so they need this.
  existingSecret: ""

# The security context of every pod. It meets the Pod Security standard `restricted`.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# NetworkPolicies that admit only each service's own callers.
networkPolicy:
  enabled: true
  metricsFrom:  # Who may reach the HTTP port for metrics, which needs no token. By default, every pod may.
    - namespaceSelector: {}

# Mutual TLS and authorization through Istio. It needs Istio 1.24 or later, in sidecar mode and with its CNI plugin.
mesh:
  enabled: false
  trustDomain: cluster.local

# Prometheus and Grafana. The PodMonitor and the alerts need the Prometheus operator. See docs/runbook.md.
monitoring:
  podMonitor: {enabled: false, interval: 30s, labels: {}}
  # Alerts fire after `stalledMinutes` without a training step, and when the sampler's and the trainer's log-probabilities
  # differ by more than `maxMismatch` nats per token.
  alerts: {enabled: false, labels: {}, stalledMinutes: 20, maxMismatch: 0.1}
  dashboards: {enabled: true, labels: {grafana_dashboard: "1"}, annotations: {}}
