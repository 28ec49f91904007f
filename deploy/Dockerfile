# From the repository's root: docker build --file deploy/Dockerfile --tag nndriver:0.1.0 .

FROM debian:bookworm-slim AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3 tini \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv gcc libc6-dev
WORKDIR /source
COPY pyproject.toml README.md ./
COPY driver driver
COPY backends backends
COPY native native
RUN python3 -m venv /opt/nndriver && /opt/nndriver/bin/pip install --no-cache-dir .

FROM python
COPY --from=build /opt/nndriver /opt/nndriver
# NVIDIA's container toolkit brings the driver, but most releases leave out the file that names it.
RUN mkdir -p /etc/OpenCL/vendors /models \
    && echo libnvidia-opencl.so.1 >/etc/OpenCL/vendors/nvidia.icd \
    && useradd --uid 10001 --user-group --home-dir /var/lib/nndriver --no-create-home nndriver \
    && install -d -m 0700 -o nndriver -g nndriver /var/lib/nndriver
# It writes only to its home, which replicas may share, and to /tmp. Some clusters mount the driver
# in /usr/local/nvidia.
ENV PATH=/opt/nndriver/bin:$PATH \
    HOME=/var/lib/nndriver \
    NNDRIVER_SERVICE_DIR=/tmp/services \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:9464'); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
# tini reaps the processes that a crashed worker leaves.
ENTRYPOINT ["tini", "--", "nndriver"]
CMD ["serve", "--listen", "0.0.0.0:50051", "--metrics", "0.0.0.0:9464", "--log-format", "json", \
     "--tls-cert", "/run/secrets/tls.crt", "--tls-key", "/run/secrets/tls.key", \
     "--token-file", "/run/secrets/token", "--model-folder", "/models"]
