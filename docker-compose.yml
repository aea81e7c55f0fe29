services:
  layerwatch:
    build:
      context: .
      dockerfile: server/Dockerfile
    # The server has no authentication. Set LAYERWATCH_PUBLISH only on a network that you trust.
    ports:
      - "${LAYERWATCH_PUBLISH:-127.0.0.1}:7766:7766"
      - "${LAYERWATCH_PUBLISH:-127.0.0.1}:7767:7767"
    volumes:
      - data:/data
    restart: unless-stopped
    # Time for the last commit and DuckDB's checkpoint.
    stop_grace_period: 30s

volumes:
  data:
