# Three images: --target buffer, cpu or cuda. `make images` builds them. The base needs Python 3.11 or later, with venv.
ARG BASE_IMAGE=docker.io/library/python:3.11.13-slim-bookworm

FROM ${BASE_IMAGE} AS python
ENV PATH=/opt/mopd/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1 HOME=/tmp
RUN python3 -m venv /opt/mopd && useradd --uid 10001 --user-group --home-dir /tmp mopd
WORKDIR /tmp

# The lists alone, so that no other change to the project installs the libraries again.
FROM python AS lists
COPY pyproject.toml constraints.txt deploy/clients.lock ./
RUN mkdir /lists && grep -v '^torch==' constraints.txt > /lists/pins.txt && grep '^torch==' constraints.txt > /lists/torch.txt \
 && python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; extras = p["optional-dependencies"]; \
print(*p["dependencies"], *extras["quantize"], *extras["tensorboard"], *extras["wandb"], sep="\n")' > /lists/all.txt
# OpenEnv is installed without its dependencies, since its client needs neither gradio nor openai.
RUN grep -v '^openenv==' clients.lock >> /lists/all.txt && grep '^openenv==' clients.lock > /lists/openenv.txt

FROM python AS package
COPY pyproject.toml README.md /source/
COPY mopd /source/mopd
COPY services /source/services
# The wheel has a place for the chart, which no pod needs.
RUN mkdir -p /source/deploy/helm && pip install --no-deps --no-warn-script-location --root /package /source

FROM python AS service-libraries
COPY --from=lists /lists /opt/mopd/lists
RUN pip install --constraint /opt/mopd/lists/pins.txt fastapi fsspec grpcio grpcio-health-checking grpcio-reflection \
    kubernetes numpy prometheus-client protobuf psutil pydantic pyyaml redis hiredis structlog uvicorn

FROM service-libraries AS cpu-libraries
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG PIP_FIND_LINKS
# The root file system is read-only in a pod, so everything is compiled here, on every core. torch ships a file in a
# newer Python's syntax.
RUN cd /opt/mopd/lists && pip install --no-compile --no-deps --index-url "$CPU_TORCH_INDEX" --requirement torch.txt \
 && pip install --no-compile --constraint pins.txt --requirement all.txt \
 && pip install --no-compile --no-deps --requirement openenv.txt \
 && python -m compileall -q -j 0 -x '/torch/testing/_internal/' /opt/mopd/lib

# PyPI's torch brings CUDA and NCCL with it, and the node supplies the driver.
FROM service-libraries AS cuda-torch
# A broadcast needs the same NCCL as SGLang's, so this is the torch of the chart's images.sglang.
ARG CUDA_TORCH_VERSION=2.15.0
RUN cd /opt/mopd/lists && if [ -n "$CUDA_TORCH_VERSION" ]; then echo "torch==$CUDA_TORCH_VERSION" > torch.txt; fi \
 && pip install --constraint pins.txt --requirement torch.txt --requirement all.txt \
 && pip install --no-deps --requirement openenv.txt
# Triton and torch.compile call a compiler at run time, and NCCL loads the RDMA libraries if there is such a device.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ ibverbs-providers && rm -r /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64

# PyPI has only the source of causal-conv1d. It is compiled for that torch, by a CUDA of the same major version.
FROM cuda-torch AS cuda-wheels
COPY --from=docker.io/nvidia/cuda:13.0.3-cudnn-devel-ubuntu24.04 /usr/local/cuda-13.0 /usr/local/cuda
RUN pip install ninja setuptools wheel \
 && CAUSAL_CONV1D_FORCE_BUILD=TRUE pip wheel --no-deps --no-build-isolation --wheel-dir /wheels causal-conv1d==1.7.0

# The kernels of hybrid models, such as Qwen3.5. transformers passes over one that fails to import, so the build tries.
FROM cuda-torch AS cuda-libraries
COPY --from=cuda-wheels /wheels /opt/mopd/wheels
RUN cd /opt/mopd/lists && pip install --constraint pins.txt --constraint torch.txt ../wheels/*.whl flash-linear-attention==0.6.2 \
 && python -c 'import causal_conv1d, fla.ops.gated_delta_rule'

FROM service-libraries AS buffer
COPY --from=package /package /
USER 10001:10001
CMD ["python", "-m", "mopd_buffer", "--help"]

FROM cuda-libraries AS cuda
COPY --from=package /package /
USER 10001:10001
CMD ["mopd", "--help"]

FROM cpu-libraries AS cpu
COPY --from=package /package /
USER 10001:10001
CMD ["mopd", "--help"]
