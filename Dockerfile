ARG PYTHON_VERSION=3.11

# The full image has the C++ compiler. The slim one below has the same Python and C library.
FROM python:${PYTHON_VERSION}-bookworm AS build
ENV PATH=/opt/narrowcast/bin:$PATH \
    PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src

COPY requirements.txt ./
RUN python -m venv /opt/narrowcast \
    && pip install --no-cache-dir --no-deps --requirement requirements.txt

COPY pyproject.toml CMakeLists.txt README.md ./
COPY engine engine
COPY service service
# A failed compilation falls back to pure Python, which the import turns into a failed build.
RUN pip install --verbose --no-cache-dir --no-deps --no-build-isolation . \
    && python -I -c "import engine.backends.cpu_acc._native" \
    && pip check \
    && pip uninstall --yes cmake ninja nanobind scikit-build-core setuptools


FROM build AS cpu-packages
RUN pip uninstall --yes pip


# PyTorch's packages hold CUDA, cuBLAS and cuDNN. Only the driver comes from the host.
FROM build AS gpu-packages
COPY requirements-gpu.txt ./
RUN pip install --no-cache-dir --no-deps --requirement requirements-gpu.txt \
    && pip check \
    && python -I -c "import engine.backends.gpu_acc.cuda" \
    && pip uninstall --yes pip


# For repositories that have only PyTorch's weights.
FROM build AS export-packages
COPY requirements-dev.txt requirements-gpu.txt requirements-models.txt ./
RUN pip install --no-cache-dir --constraint requirements.txt --constraint requirements-dev.txt \
        --constraint requirements-gpu.txt --constraint requirements-models.txt timm torch transformers \
    && pip check \
    && pip uninstall --yes pip


FROM python:${PYTHON_VERSION}-slim-bookworm AS runtime
# As process 1, tini reaps the builds whose worker has died. Kubernetes has no `--init`.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends 'tini=0.19.*' \
    && rm -rf /var/lib/apt/lists/*
RUN install -d -o 10001 -g 10001 -m 700 /data && install -d -o 10001 -g 10001 -m 750 /keys

# TMPDIR makes /data the only place that is written, so the root can be read-only.
ENV PATH=/opt/narrowcast/bin:$PATH \
    TMPDIR=/data \
    HF_HOME=/data/huggingface \
    NARROWCAST_HOST=0.0.0.0 \
    NARROWCAST_PORT=8000 \
    NARROWCAST_DATA_DIR=/data
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000

HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-I", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['NARROWCAST_PORT'])); c.request('GET', '/health/ready'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "-s", "--", "narrowcast"]
CMD ["serve"]


FROM runtime AS gpu
COPY --from=gpu-packages /opt/narrowcast /opt/narrowcast
# NVIDIA's container runtime mounts the driver where it is found; some Kubernetes nodes mount it in this folder.
# The cache is for kernels that the driver compiles, which would otherwise go to a home that does not exist.
# PyTorch would compile some of its own kernels on first use, and the image has no compiler.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    CUDA_CACHE_PATH=/data/cuda-cache \
    TORCH_DISABLE_NATIVE_JIT=1


FROM runtime AS export
COPY --from=export-packages /opt/narrowcast /opt/narrowcast


# The last stage is the default target.
FROM runtime AS cpu
COPY --from=cpu-packages /opt/narrowcast /opt/narrowcast
