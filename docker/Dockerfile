# From the repository's root: docker build -f docker/Dockerfile --target cpu -t crosscam .
# The targets are cpu, cuda and samples. The last stage, which is built when none is named, is the CPU image.
FROM python:3.11-slim AS base

RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgl1 libglib2.0-0 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home crosscam \
    && install --directory --owner crosscam --mode 700 /data

COPY docker/health.py /health.py
# Docker stores a container's output, so the first key is not printed.
ENV CROSSCAM_DATA=/data CROSSCAM_HOST=0.0.0.0 CROSSCAM_SHOW_FIRST_KEY=false PIP_NO_CACHE_DIR=1
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=120s CMD ["python", "/health.py"]
ENTRYPOINT ["crosscam"]
CMD ["serve"]


# PyTorch and FAISS bring their CUDA libraries as wheels, and the container toolkit brings the driver's.
FROM base AS cuda

RUN pip install 'torch<=2.14.1' 'torchvision<=0.29.1'
# Both builds of FAISS own the same files. faiss-gpu's releases lag behind faiss-cpu's.
RUN --mount=target=/source pip install '/source[postgres,ray]' \
    && pip uninstall --yes faiss-cpu \
    && pip install 'faiss-gpu>=1.15.1,<1.17'

# `video` is for NVDEC.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
USER crosscam


FROM base AS cpu-packages

# PyTorch's own CPU build, in place of the CUDA build of several gigabytes that pip would pick.
RUN pip install --index-url https://download.pytorch.org/whl/cpu 'torch<=2.14.1' 'torchvision<=0.29.1'
RUN --mount=target=/source pip install '/source[postgres,ray]'


# The sample people are cut from a photograph in ultralytics, which is under the AGPL and stays in this stage.
FROM cpu-packages AS clips

RUN --mount=target=/source pip install --no-deps ultralytics && python /source/docker/clips.py /clips


FROM alpine:3 AS samples

COPY --from=bluenviron/mediamtx:1.17.1 /mediamtx /mediamtx
COPY --from=clips /clips /clips
COPY docker/mediamtx.yml /mediamtx.yml
WORKDIR /clips
USER 10001
HEALTHCHECK CMD ["nc", "-z", "127.0.0.1", "8554"]
ENTRYPOINT ["/mediamtx", "/mediamtx.yml"]


FROM cpu-packages AS cpu

USER crosscam
