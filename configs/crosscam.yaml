# Every setting, at its default: crosscam serve --config configs/crosscam.yaml
# A variable such as CROSSCAM_PORT overrides this file, and a flag overrides both.

data: crosscam-data  # the data directory, for `serve`
store:               # postgresql://user:password@host/database; empty means SQLite, in the data directory
host: 127.0.0.1      # before opening it to a network, give it a certificate or put a TLS proxy in front
port: 8000
url:                 # where commands and sign-in links reach the service; empty means at `host` and `port`
api_key:             # empty means the key that the first start created; prefer CROSSCAM_API_KEY
tls_cert:            # a PEM file; with it, the service speaks HTTPS
tls_key:             # its key, unless that is in the same file
allow_plain_http: false  # serve plain HTTP beyond loopback; only for a port that is protected otherwise, as in Compose
show_first_key: true     # print the key that a first start creates; the Docker images do not, since Docker stores the output
log_format: text     # or json: one object per line

device: auto         # auto, cpu or cuda
detector: yolov7-nano
reid: resnet18-stripes

ray:                 # a cluster's HOST:PORT, or local; empty means that this process does the tracking
cameras_per_worker: 4  # live cameras that share one copy of the models on a cluster

threads:             # for the networks on a CPU; empty means every core. On a cluster, per worker: docs/how-to/run-a-cluster.md
max_fps: 10          # frames analyzed per second on each camera, at least 1; a lower rate allows more cameras
min_score: 0.45      # the detection confidence threshold; a lower value gives higher recall and more false positives
min_height:          # the height in pixels of the smallest people to detect; a lower value is much slower. See docs/reference/models.md

# Thresholds between 0 and 1. Empty means the value in the embedder's card. Higher values give fewer false matches and fewer true ones.
link_score:          # the similarity from which sightings share an identity
name_score:          # the cosine similarity to an enrollment image from which a sighting takes its name

reach_hours: 12      # the association window: how long a sighting or a registration is matched automatically, since clothes change

retention_days: 30   # after which a sighting that is not on hold is removed; 0 keeps them indefinitely
max_disk_gb:         # of sightings' crops and embeddings, beyond which the oldest are removed; empty means no limit
min_free_gb:         # free disk space below which new sightings replace the oldest; empty means 2, or a fifth of a small disk; 0 turns it off
audit_days: 365      # for which the audit log is kept

alert_seconds: 300   # the minimum time between two alerts for one watched person
mqtt_url:            # mqtt[s]://[user:password@]host[:port]; empty means no MQTT
mqtt_topic: crosscam
