# An image for the server and the app. docs/install.md says how to run it.
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
# For an NVIDIA GPU, give one of uv's CUDA backends, as in --build-arg TORCH_BACKEND=cu130.
ARG TORCH_BACKEND=cpu
RUN pip install --no-cache-dir uv && python -m venv /opt/graftlm
COPY . /source
RUN uv pip install --no-cache --compile-bytecode --python /opt/graftlm --torch-backend "$TORCH_BACKEND" "/source[gguf]"

FROM python:3.12-slim
# The C kernel's threads come from OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home graftlm && install -d -o graftlm /models /workspace /cache
COPY --from=build /opt/graftlm /opt/graftlm
ENV PATH=/opt/graftlm/bin:$PATH HF_HOME=/cache/huggingface GRAFTLM_CACHE=/cache/graftlm
USER graftlm
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["graftlm"]
CMD ["serve", "/models", "--watch", "--host", "0.0.0.0"]
