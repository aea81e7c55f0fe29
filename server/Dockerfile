# Build from the repository's root: docker build -f server/Dockerfile .
FROM python:3.12-slim

WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY proto proto
COPY client client
COPY server server
# ClickHouse's client, without the half gigabyte of its embedded engine.
RUN pip install --no-cache-dir ".[server]" "clickhouse-connect>=1.14"

RUN useradd --system --uid 10001 layerwatch && install -d -o layerwatch /data
USER 10001
WORKDIR /data
VOLUME /data

ENV LAYERWATCH_DATA=/data LAYERWATCH_HOST=0.0.0.0 LAYERWATCH_PORT=7766 LAYERWATCH_INGEST_PORT=7767 \
    LAYERWATCH_AUTH=true
EXPOSE 7766 7767
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import os, layerwatch; assert layerwatch.Client('http://127.0.0.1:' + os.environ['LAYERWATCH_PORT']).health()['status'] == 'ok'"]
CMD ["layerwatch-server", "serve"]
