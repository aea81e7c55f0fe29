services:
  layerwatch:
    build:
      context: .
      dockerfile: server/Dockerfile
    environment:
      LAYERWATCH_AUTH: "true"
      LAYERWATCH_STORE: ${CLICKHOUSE_PASSWORD:+clickhouse://layerwatch:${CLICKHOUSE_PASSWORD}@clickhouse/layerwatch}
    depends_on:
      clickhouse:
        condition: service_healthy
        required: false
    # HTTP carries tokens in the clear. Beyond a trusted network, put a proxy with TLS before it.
    ports:
      - "${LAYERWATCH_PUBLISH:-127.0.0.1}:7766:7766"
      - "${LAYERWATCH_PUBLISH:-127.0.0.1}:7767:7767"
    volumes:
      - data:/data
    restart: unless-stopped
    # Time for the last commit and the last compaction.
    stop_grace_period: 30s

  # CLICKHOUSE_PASSWORD=... docker compose --profile clickhouse up
  clickhouse:
    profiles: [clickhouse]
    image: clickhouse/clickhouse-server:26.8
    environment:
      CLICKHOUSE_USER: layerwatch
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:-}
    volumes:
      - clickhouse:/var/lib/clickhouse
    ulimits:
      nofile: 262144
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8123/ping"]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

volumes:
  data:
  clickhouse:
