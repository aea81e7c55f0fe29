services:
  layerwatch:
    build:
      context: .
      dockerfile: server/Dockerfile
    environment:
      LAYERWATCH_AUTH: "true"
    # HTTP carries tokens in the clear. Beyond a trusted network, put a proxy with TLS before it.
    ports:
      - "${LAYERWATCH_PUBLISH:-127.0.0.1}:7766:7766"
      - "${LAYERWATCH_PUBLISH:-127.0.0.1}:7767:7767"
    volumes:
      - data:/data
    restart: unless-stopped
    # Time for the last commit and the last compaction.
    stop_grace_period: 30s

volumes:
  data:
