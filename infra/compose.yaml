# After `make image`:  docker compose --file infra/compose.yaml up
# It serves HF_MODEL_ID. For a folder of your own, remove that line and mount the folder instead.
services:
  rollserve:
    image: rollserve:${TAG:-0.1.0-cpu}
    pull_policy: never
    ports:
      - 127.0.0.1:${PORT:-8080}:8080
    environment:
      HF_MODEL_ID: ${HF_MODEL_ID:-HuggingFaceTB/SmolLM2-135M-Instruct}
      HF_TOKEN:
    volumes:
      - cache:/tmp/.cache
      # - ./my-model:/opt/ml/model:ro
    # gpus: all  # with TAG=0.1.0-cu130
    stop_grace_period: 30s  # as on SageMaker
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/ping')"]
      interval: 10s
      start_period: 10m

volumes:
  cache:
