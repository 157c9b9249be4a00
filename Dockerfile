# Two images: the API, which has no torch, and the worker, which is the default target.
#   docker build --target api --tag gradmill-api .
#   docker build --tag gradmill-worker .
#   docker build --build-arg TORCH_BUILD=cuda --tag gradmill-worker-cuda .

# Any image with Python 3.11 or later, its venv module and useradd.
ARG BASE=python:3.11-slim

FROM ${BASE} AS base
ENV PATH=/opt/gradmill/bin:$PATH PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --create-home gradmill

FROM base AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/gradmill
WORKDIR /source
COPY constraints.txt .

FROM build AS api-build
COPY . .
RUN pip install --constraint constraints.txt ".[service]"

FROM build AS worker-build
# `cpu` or `cuda`. PyPI's torch carries its own CUDA libraries, so both have the same base.
ARG TORCH_BUILD=cpu
# Another index for torch: a mirror, or a build for an older driver.
ARG TORCH_INDEX
RUN case "$TORCH_BUILD" in \
      cpu) index="${TORCH_INDEX:-https://download.pytorch.org/whl/cpu}" ;; \
      cuda) index="$TORCH_INDEX" ;; \
      *) echo "TORCH_BUILD must be cpu or cuda" >&2; exit 1 ;; \
    esac && pip install ${index:+--index-url "$index"} "$(grep '^torch==' constraints.txt)"
COPY . .
RUN pip install --constraint constraints.txt ".[worker]"

FROM base AS api
COPY --from=api-build /opt/gradmill /opt/gradmill
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/health/live', trust_env=False).raise_for_status()"]
CMD ["gradmill", "serve", "--host", "0.0.0.0", "--port", "8000"]

FROM base AS worker
COPY --from=worker-build /opt/gradmill /opt/gradmill
USER 10001
ENV GRADMILL_METRICS_HOST=0.0.0.0 GRADMILL_METRICS_PORT=9100
EXPOSE 9100
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:9100/health/ready', trust_env=False).raise_for_status()"]
CMD ["gradmill", "worker"]
