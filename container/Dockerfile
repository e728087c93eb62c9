# Two images, `--target cpu` and `--target cuda`. `make image` has the flags that SageMaker needs.
# torch's wheels bring their own CUDA and the host brings the driver, so both have the same base.
ARG BASE=debian:bookworm-slim
# Only its cuda-compat-13-0 is taken. LMI's image is built on the same release.
ARG CUDA_COMPAT_IMAGE=docker.io/nvidia/cuda:13.0.2-base-ubuntu22.04

FROM ${CUDA_COMPAT_IMAGE} AS cuda-compat

FROM ${BASE} AS python
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3 \
 && rm -rf /var/lib/apt/lists/*

FROM python AS toolchain
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
 && python3 -m venv /opt/rollserve
# For builds behind a mirror. No stage that has these is shipped.
ARG PIP_CERT PIP_FIND_LINKS PIP_INDEX_URL
ENV PATH=/opt/rollserve/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_CERT=$PIP_CERT PIP_FIND_LINKS=$PIP_FIND_LINKS PIP_INDEX_URL=$PIP_INDEX_URL
COPY container/requirements*.txt /pins/

# The kernels are compiled for every instruction set, so the image suits any host of its platform.
FROM toolchain AS wheel
COPY CMakeLists.txt LICENSE README.md pyproject.toml /source/
COPY serving /source/serving
RUN pip wheel --no-deps --wheel-dir /wheel /source \
 && python -m zipfile --list /wheel/*.whl | grep kernels/cpu/_baseline

FROM toolchain AS cpu-packages
# The usual wheel of torch brings gigabytes of CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --constraint /pins/requirements.txt ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch \
 && pip install --no-deps --requirement /pins/requirements.txt \
 && pip check

FROM toolchain AS cuda-packages
# torch and vLLM pin their own CUDA libraries and Triton.
RUN pip install --requirement /pins/requirements-cuda.txt \
 && python -c 'import torch; assert torch.version.cuda == "13.0", "the tag says cu130"'
# FlashInfer would otherwise fetch or compile its kernels on an endpoint, which may have no network,
# and has no CUDA toolkit. They are on its own index, or on a mirror of that.
ARG FLASHINFER_INDEX
RUN python -m flashinfer download-kernels ${FLASHINFER_INDEX:+ \
      --cubin-index-url $FLASHINFER_INDEX --jit-cache-index-url $FLASHINFER_INDEX/cu130}
ARG EXTRAS
RUN [ -z "$EXTRAS" ] || pip install --constraint /pins/requirements-cuda.txt --requirement /pins/requirements-extras.txt

FROM python AS runtime
LABEL org.opencontainers.image.title=rollserve \
      org.opencontainers.image.licenses=Apache-2.0 \
      com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true \
      com.amazonaws.sagemaker.capabilities.multi-models=true
# On SageMaker, only /tmp is sure to be writable.
ENV PATH=/opt/rollserve/bin:$PATH \
    XDG_CACHE_HOME=/tmp/.cache \
    TORCHINDUCTOR_CACHE_DIR=/tmp/.cache/torchinductor \
    PYTHONDONTWRITEBYTECODE=1 \
    HF_HUB_DISABLE_TELEMETRY=1
RUN mkdir --mode 1777 /tmp/.cache
WORKDIR /opt/ml/model
COPY container/entrypoint /usr/local/bin/
EXPOSE 8080
ENTRYPOINT ["entrypoint"]
CMD ["serve"]

FROM runtime AS cuda
# At run time, Triton compiles a launcher in C for each kernel, and torch.compile may compile C++.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ python3-dev \
 && rm -rf /var/lib/apt/lists/*
# Not in /usr/local/cuda/compat, from where NVIDIA's container toolkit may enable them by rules of
# its own. The entry point decides. Loading one shows that it is there, and suits this base.
COPY --from=cuda-compat /usr/local/cuda-13.0/compat /opt/cuda-compat
RUN python3 -c 'import ctypes; ctypes.CDLL("/opt/cuda-compat/libcuda.so.1")'
# As on LMI's image, which asks by it for driver 535 (CUDA 12.2) where SageMaker's default is 470.
# The libraries above run on 535, and not on 470.
LABEL com.amazonaws.sagemaker.inference.cuda.verified_versions=12.2
# Hosts without NVIDIA's container toolkit mount the driver's libraries under /usr/local/nvidia.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRITON_CACHE_DIR=/tmp/.cache/triton \
    CUDA_CACHE_PATH=/tmp/.cache/cuda \
    FLASHINFER_WORKSPACE_BASE=/tmp \
    TILELANG_CACHE_DIR=/tmp/.cache/tilelang \
    TVM_FFI_CACHE_DIR=/tmp/.cache/tvm-ffi \
    VLLM_NO_USAGE_STATS=1
# DeepGEMM compiles its kernels with a CUDA toolkit. Without it, vLLM uses CUTLASS's or Triton's.
ENV VLLM_USE_DEEP_GEMM=0
COPY --from=cuda-packages /opt/rollserve /opt/rollserve
COPY --from=wheel /wheel /wheel
RUN pip install --quiet --no-cache-dir --no-index /wheel/*.whl && rm -r /wheel

FROM runtime AS cpu
COPY --from=cpu-packages /opt/rollserve /opt/rollserve
COPY --from=wheel /wheel /wheel
RUN pip install --quiet --no-cache-dir --no-index /wheel/*.whl && rm -r /wheel
